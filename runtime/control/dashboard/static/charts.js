// Charts of the dumps that this page has seen: agents, mailboxes, and each provider.

import { byId, h, render } from "./dom.js";
import { count, duration, faultOf, isAgent, nameOf, plural, status } from "./parts.js";

const [SHORTEST_SPAN, LONGEST_SPAN] = [20, 300]; // seconds
const HEADROOM = 1.15;

export class Charts {
  #history = new Map();

  show({ actors, providers, at }) {
    const charts = [agentChart(actors), mailboxChart(actors), ...providers.map((each) => providerChart(each, at))];
    this.#history = new Map(
      charts.map(({ id, values }) => {
        const recent = (this.#history.get(id) ?? []).filter((sample) => at - sample.at <= LONGEST_SPAN);
        return [id, [...recent, { at, values }]];
      }),
    );
    render(byId("charts"), charts.map((chart) => figure(chart, this.#history.get(chart.id))));
  }
}

function agentChart(actors) {
  const agents = actors.filter(isAgent);
  const working = agents.filter((agent) => agent.status !== "sleeping" && agent.status !== "receiving");
  const values = { "at work": working.length, stuck: agents.filter((agent) => agent.stuck).length };
  return { id: "agents", title: "Agents", values };
}

function mailboxChart(actors) {
  const fullest = actors.reduce((most, actor) => (actor.mailbox > most.mailbox ? actor : most), { mailbox: 0 });
  const values = { messages: actors.reduce((sum, actor) => sum + actor.mailbox, 0), deepest: fullest.mailbox };
  return { id: "mailboxes", title: "Mailboxes", values, remark: fullest.key && `deepest: ${nameOf(fullest.key)}` };
}

function providerChart(provider, at) {
  const { name, breaker, in_flight, queued, paused_for, requests } = provider;
  const paused = breaker === "closed" && paused_for > 0;
  return {
    id: `provider ${name}`,
    title: `Provider ${name}`,
    values: { "in flight": in_flight, queued },
    remark: plural(requests, "request"),
    fault: provider.current_error && faultOf(provider, at),
    state: paused
      ? status("paused", `paused ${duration(paused_for)}`)
      : status(breaker, `breaker ${breaker.replace("_", " ")}`),
  };
}

function figure({ id, title, values, remark, fault, state }, samples) {
  const now = samples.at(-1).at;
  const span = Math.max(SHORTEST_SPAN, now - samples[0].at);
  const peak = Math.max(...samples.flatMap((sample) => Object.values(sample.values)));
  const x = (sample) => (100 - ((now - sample.at) / span) * 100).toFixed(2);
  const y = (value) => (98 - (value / (Math.max(peak, 1) * HEADROOM)) * 98).toFixed(2);
  const series = Object.keys(values).map((name, number) => {
    const d = `M${samples.map((sample) => `${x(sample)} ${y(sample.values[name])}`).join("L")}`;
    const style = `--series: var(--series-${number});`;
    return {
      legend: h("span.legend", { style }, h("strong", {}, count(values[name])), ` ${name}`),
      paths: number
        ? h("path.line.second", { d, style })
        : [h("path.area", { d: `${d}V100H${x(samples[0])}Z`, style }), h("path.line", { d, style })],
    };
  });
  return h(
    "figure.panel",
    { key: id, "aria-label": title },
    h("header", {}, h("h2", {}, title), state),
    h("div.legends", {}, series.map((each) => each.legend), h("span.detail", { title: remark }, remark)),
    h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": true }, series.map((each) => each.paths)),
    h("figcaption", {}, h("span", {}, `last ${duration(span)}`), h("span", {}, `peak ${count(peak)}`)),
    fault && h("p.fault", { tabindex: 0 }, fault),
  );
}
