// The chosen run: what it is, how it ended, what it needs from a person, its delegation graph and its steps.

import { perform } from "./api.js";
import { cards } from "./cards.js";
import { byId, h, oncePerFrame, render } from "./dom.js";
import { Graph } from "./graph.js";
import { notices } from "./notices.js";
import { button, clip, count, duration, facts, isUnfinished, status, statusOf, tokensOf, when } from "./parts.js";
import { poll } from "./poll.js";
import { attachments } from "./step.js";
import { copyAndDownload, excerpt, passage, read } from "./text.js";
import { Timeline } from "./timeline.js";
import { costText, gapsIn, tokensText } from "./usage.js";
import { Watch } from "./watch.js";

const TASK_SHOWN = { chars: 200, lines: 2 };
const ANSWER_SHOWN = { chars: 3000, lines: 24 };
const LONGEST_FACT = 600;

export class RunView {
  #watch = null;
  #chosen = null; // the agent whose steps are on show, or null for all
  #actors = new Map();
  #now = 0;
  #dump = { actors: [] };
  #trouble = null;
  #hasNoRuns = false;
  #actions;
  #graph = new Graph((task) => this.#choose(task));
  #timeline;
  #drawDraftsSoon = oncePerFrame(() => this.#timeline.showDrafts());

  constructor(actions) {
    this.#actions = actions;
    this.#timeline = new Timeline(actions, (agent) => this.#choose(agent));
    this.refresh = poll(() => (this.#watch ? this.#load(this.#watch) : this.#openLatest()), () => {});
  }

  get id() {
    return this.#watch?.id;
  }

  /** With no `id` it opens the latest run, as soon as there is one. */
  open(id) {
    if (id !== this.id) this.#startOver(id);
  }

  /** A dump knows what each working agent is doing, where the report says only "running". */
  showActors(dump) {
    const { actors, at } = (this.#dump = dump);
    this.#actors = new Map(actors.filter((actor) => actor.run === this.id).map((actor) => [actor.task_id, actor]));
    this.#now = at;
    this.#draw(this.#trouble);
  }

  #startOver(id) {
    this.#watch?.stop();
    this.#watch = id ? new Watch(id, this.#drawDraftsSoon, this.refresh) : null;
    [this.#chosen, this.#trouble, this.#hasNoRuns] = [null, null, false];
    this.showActors(this.#dump);
    this.refresh();
  }

  async #openLatest() {
    const [latest] = (await perform("runs", { limit: 1 })).runs;
    if (this.#watch) return; // the operator has chosen one meanwhile
    if (latest) return this.#startOver(latest.id);
    this.#hasNoRuns = true;
    this.#draw(null);
  }

  async #load(watch) {
    const trouble = await watch.load().catch((error) => error);
    if (watch !== this.#watch) return;
    if (trouble?.kind === "unknown_run" && watch.report) return this.#startOver(watch.id); // it has been erased
    this.#draw(trouble?.message);
    if (trouble) throw trouble;
  }

  #choose(task) {
    this.#chosen = task;
    this.#draw(this.#trouble);
  }

  #draw(trouble) {
    this.#trouble = trouble;
    const report = this.#watch?.report;
    const steps = Map.groupBy(this.#watch?.steps ?? [], (step) => step.agent);
    const agents = (report?.agents ?? []).map((agent) => {
      const actor = isUnfinished(agent) ? this.#actors.get(agent.id) : undefined;
      const gaps = gapsIn(agent, steps.get(agent.id) ?? []);
      return { ...agent, actor, gaps, doing: actor ? statusOf(actor) : agent.status };
    });
    this.#timeline.show(report ? this.#watch : null, agents, this.#chosen, () => {
      byId("run").dataset.empty = !report;
      render(byId("run-head"), report ? this.#head(report) : this.#placeholder(), trouble && h("p.error", {}, trouble));
      this.#graph.show(agents, this.#chosen);
    });
  }

  #placeholder() {
    if (!this.#hasNoRuns) return h("p.empty", {}, this.#watch ? `Run ${this.id}` : "Loading…");
    const start = button("Start a task", this.#actions.newTask, "primary");
    return h("div.empty", {}, h("p", {}, "No run yet. Its agents and their output will show here."), start);
  }

  #head(report) {
    const { id, task, usage, behind, joined } = report;
    const gaps = gapsIn(report, this.#watch.steps);
    const summary = {
      Run: id,
      Session: clip(report.session, 60),
      Started: when(report.accepted_at),
      Time: duration((report.finished_at ?? this.#now) - report.accepted_at),
      Agents: count(report.agents.length),
      Tokens: tokensText(tokensOf(usage), gaps),
      Cost: costText(usage.cost, tokensOf(usage), gaps),
      Attached: clip(attachments(report.attachments), LONGEST_FACT),
    };
    const open = () => read(`Run ${id}`, passage("Task", task, `${id}-task.txt`));
    return [
      h(
        "div.title",
        {},
        h("div.task", {}, excerpt("h2", task, { ...TASK_SHOWN, open })),
        status(report.status),
        h("div.buttons", {}, this.#buttons(report)),
      ),
      h("dl.summary", {}, facts(summary)),
      h("p.lineage", {}, this.#lineage(report)),
      behind && h("p.queued", {}, joined ? "Its task went to run " : "Queued behind run ", this.#link(behind)),
      cards(report, this.#actions),
      notices(report, this.#dump),
      isUnfinished(report) ? warningsOf(report) : result(report),
    ];
  }

  #buttons(report) {
    const { id, agents } = report;
    const { cancel, exportRun, retryRun } = this.#actions;
    const lacksWork = [report, ...agents].some((each) => each.status !== "completed");
    const isRetried = report.reruns.some((each) => each.kind === "retry");
    return [
      button("Export", () => exportRun(id)),
      isUnfinished(report)
        ? button("Cancel run", () => cancel(id), "danger")
        : lacksWork && !isRetried && button("Retry…", () => retryRun(id), "primary"),
    ];
  }

  #lineage({ origin, reruns }) {
    const link = (words, { run, step }) => h("span", { key: run }, `${words} `, this.#link(run), step && ` at step ${step}`);
    return [
      origin && link(origin.kind === "retry" ? "Retry of" : "Fork of", origin),
      reruns.map((each) => link(each.kind === "retry" ? "Retried as" : "Forked as", each)),
    ];
  }

  #link(run) {
    return button(run, () => this.#actions.showRun(run), "link");
  }
}

const warningsOf = ({ warnings }) => warnings.map((warning) => h("p.warning", {}, warning));

function result(report) {
  const { id, status: outcome, output, error, partial } = report;
  const answer = output ?? partial;
  const shown = (selector, heading, text) => {
    const open = () => read(`Run ${id}`, passage(heading, text, `${id}-${heading.toLowerCase()}.txt`));
    return excerpt(selector, text, { ...ANSWER_SHOWN, open });
  };
  return h(
    "div.result",
    { key: "result" },
    h("header", {}, status(outcome), error && h("code", {}, error.kind), answer && copyAndDownload(answer, `${id}-answer.txt`)),
    error && h("div", {}, shown("p.error", "Error", error.message)),
    warningsOf(report),
    partial && h("h3", {}, "Not a whole answer"),
    answer && h("div", {}, shown("p.text", "Answer", answer)),
  );
}
