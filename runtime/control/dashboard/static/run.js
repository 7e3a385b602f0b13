// The chosen run: what it is, what it needs from a person, its delegation graph and its output.

import { cards } from "./cards.js";
import { byId, h, oncePerFrame, render } from "./dom.js";
import { Graph } from "./graph.js";
import {
  button, clip, cost, count, depthColour, duration, facts, isUnfinished, nameOf, status, statusOf, tokensOf,
} from "./parts.js";
import { poll } from "./poll.js";
import { Watch } from "./watch.js";

const LONGEST_TASK = 600;
const LONGEST_ANSWER = 200_000;

export class RunView {
  #watch = null;
  #chosen = null; // the task whose output is on show, or null for all
  #actors = new Map();
  #now = 0;
  #trouble = null;
  #actions;
  #graph = new Graph((task) => this.#choose(task));
  #drawOutputSoon = oncePerFrame(() => this.#drawOutput());

  constructor(actions) {
    this.#actions = actions;
    this.refresh = poll(
      async () => {
        await this.#watch?.load();
        this.#draw(null);
      },
      (error) => this.#draw(error.message),
    );
  }

  get id() {
    return this.#watch?.id;
  }

  open(id) {
    if (id === this.id) return;
    this.#watch?.stop();
    this.#watch = new Watch(id, this.#drawOutputSoon, this.refresh);
    this.#chosen = null;
    this.#actors.clear();
    this.#draw(null);
    this.refresh();
  }

  /** A dump knows what each working agent is doing, where the report says only "running". */
  showActors({ actors, at }) {
    this.#actors = new Map(actors.filter((actor) => actor.run === this.id).map((actor) => [actor.task_id, actor]));
    this.#now = at;
    this.#draw(this.#trouble);
  }

  #choose(task) {
    this.#chosen = task;
    this.#draw(this.#trouble);
  }

  #draw(trouble) {
    this.#trouble = trouble;
    const report = this.#watch?.report;
    const agents = (report?.agents ?? []).map((agent) => {
      const actor = isUnfinished(agent) ? this.#actors.get(agent.id) : undefined;
      return { ...agent, actor, doing: actor ? statusOf(actor) : agent.status };
    });
    byId("run").dataset.empty = !report;
    render(byId("run-head"), report ? this.#head(report) : this.#placeholder(), trouble && h("p.error", {}, trouble));
    this.#graph.show(agents, this.#chosen);
    render(byId("output-head"), this.#outputHead(agents));
    this.#drawOutput();
  }

  #placeholder() {
    if (this.#watch) return h("p.empty", {}, `Run ${this.id}`);
    const start = button("Start a task", this.#actions.newTask, "primary");
    return h("div.empty", {}, h("p", {}, "No run yet. Its agents and their output will show here."), start);
  }

  #head(report) {
    const { id, usage } = report;
    const summary = {
      Run: id,
      Session: clip(report.session, 60),
      Agents: count(report.agents.length),
      Tokens: count(tokensOf(usage)),
      Cost: cost(usage.cost),
      Time: duration((report.finished_at ?? this.#now) - report.accepted_at),
      ...(report.attachments.length > 0 && { Attached: clip(report.attachments.map(attached).join(", "), LONGEST_TASK) }),
    };
    return [
      h(
        "div.title",
        {},
        h("h2", { title: clip(report.task, LONGEST_TASK) }, clip(report.task, LONGEST_TASK)),
        status(report.status),
        isUnfinished(report) && button("Cancel run", () => this.#actions.cancel(id), "danger"),
      ),
      h("dl.summary", {}, facts(summary)),
      report.behind && h("p.queued", {}, `${report.joined ? "Its task went to" : "Queued behind"} run ${report.behind}`),
      cards(report, this.#actions),
    ];
  }

  #outputHead(agents) {
    const agent = agents.find((each) => each.id === this.#chosen);
    const depths = [...new Set(agents.map((each) => each.depth))].sort((a, b) => a - b);
    return [
      h("h2", {}, agent ? `Output of ${nameOf(agent.key)}` : "Output"),
      agent?.actor && button("Inspect", () => this.#actions.inspect(agent.key)),
      agent && button("All agents", () => this.#choose(null)),
      !agent && depths.slice(0, 5).map((depth) => h("span.legend", { style: depthColour(depth) }, `depth ${depth}`)),
    ];
  }

  #drawOutput() {
    const view = byId("output");
    const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 24;
    const report = this.#watch?.report;
    const entries = (this.#watch?.transcript.entries ?? []).filter((each) => [null, each.task].includes(this.#chosen));
    const ended = report && !isUnfinished(report) && this.#chosen === null;
    const repeatsResult = (entry) => ended && entry.depth === 0 && entry.text === report.output;
    render(
      view,
      entries.filter((entry) => !repeatsResult(entry)).map(entryView),
      ended && result(report),
      !ended && !entries.length && h("p.empty", {}, "Nothing said since you opened this run."),
    );
    if (atEnd) view.scrollTop = view.scrollHeight;
  }
}

const attached = ({ name, media_type, size }) => `${name} (${media_type}, ${size.toLocaleString("en")} bytes)`.trim();

function entryView({ id, key, depth, kind, text, streaming }) {
  return h(
    "div.entry",
    { key: id, "data-kind": kind, "data-streaming": streaming, style: key && depthColour(depth) },
    h("span.name", {}, key && nameOf(key)),
    h("p.text", {}, text),
  );
}

function result({ status: outcome, output, error, partial, warnings }) {
  return h(
    "div.result",
    { key: "result" },
    status(outcome),
    error && h("p.error", {}, error.message),
    warnings.map((warning) => h("p.warning", {}, warning)),
    partial && h("h3", {}, "Not a whole answer"),
    h("p.text", {}, clip(output ?? partial ?? "", LONGEST_ANSWER)),
  );
}
