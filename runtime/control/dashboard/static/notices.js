// What a dump knows of a run, and its report does not: what holds it up, and which of its tools outlive their calls.

import { h } from "./dom.js";
import { count, duration, faultOf, isUnfinished, nameOf, plural, runOf } from "./parts.js";

const HELD_UP = new Set(["circuit_open", "rate_limited", "backoff", "queued", "setup", "budget"]);
const MOST_SHOWN = 5;

export function notices(report, { actors, providers = [], at }) {
  const own = actors.filter((actor) => runOf(actor) === report.id);
  const held = isUnfinished(report) ? own.filter(isHeldUp) : [];
  const waits = [...Map.groupBy(held, (actor) => actor.waiting_on).values()];
  const all = [
    ...own.filter((actor) => actor.abandoned).map(threadNotice),
    ...waits.map((agents) => waitNotice(agents, providers.find((each) => each.name === agents[0].provider), at)),
  ];
  const more = all.length - MOST_SHOWN;
  return h("div", { key: "notices" }, all.slice(0, MOST_SHOWN), more > 0 && h("p.notice", {}, `and ${count(more)} more`));
}

/** A coordinator is "waiting" only for a config. */
const isHeldUp = (actor) => HELD_UP.has(actor.status) || (actor.coordinates && actor.status === "waiting");

function threadNotice({ key, tool, caller, age }) {
  const cause = `${nameOf(caller)} has given it up, but a thread cannot be stopped, so it may yet take effect.`;
  return h("p.notice", { key }, h("strong", {}, `Tool ${tool} is still at work`), `, after ${duration(age)}. ${cause}`);
}

function waitNotice([first, ...others], provider, at) {
  const who = first.coordinates ? "The run" : nameOf(first.key);
  const verb = others.length ? `and ${plural(others.length, "other")} wait` : "waits";
  return h(
    "div.notice",
    { key: first.waiting_on },
    h("strong", {}, `${who} ${verb} for ${first.waiting_on}`),
    provider?.current_error && h("p", {}, faultOf(provider, at)),
  );
}
