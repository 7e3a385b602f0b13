// A run's steps, of all its agents or of one. Only a page of them is drawn, so there may be any number.

import { perform } from "./api.js";
import { toast } from "./dialogs.js";
import { byId, h, render } from "./dom.js";
import { button, cost, count, day, isUnfinished, nameOf, pageButton, plural } from "./parts.js";
import { draftRow, isTrouble, readStep, stepRow } from "./step.js";

const PAGE = 100;
const MOST_DRAFTS = 20;
const NEAR_END = 24; // pixels
const ONLY = {
  all: () => true,
  trouble: isTrouble,
  model: (step) => step.kind === "model",
  tool: (step) => step.kind === "tool" || step.kind === "step",
  person: (step) => ["approval", "question", "message"].includes(step.kind),
};

export class Timeline {
  #panel = byId("run");
  #search = byId("step-search");
  #only = byId("step-only");
  #watch = null;
  #isLive = false;
  #agent = null; // the one whose steps are on show, or null for all
  #agents = new Map();
  #first = 0; // the place of the page's first step
  #latest = 0; // and that of the last page's
  #drawn = []; // what the page was drawn from
  #actions;
  #choose;

  constructor(actions, choose) {
    this.#actions = actions;
    this.#choose = choose;
    this.#search.oninput = this.#only.onchange = () => this.#draw(0);
  }

  /**
   * `watch` is null until it has a report, and `drawAbove` draws the rest of the panel. A reader at the end of a run
   * that goes on stays there, and is taken to the start of its result once it has one.
   */
  show(watch, agents, chosen, drawAbove) {
    const isAnother = watch !== this.#watch || chosen !== this.#agent;
    const wasAtEnd = !isAnother && this.#isAtEnd;
    if (watch !== this.#watch) [this.#search.value, this.#only.value] = ["", "all"];
    [this.#watch, this.#agent, this.#agents] = [watch, chosen, new Map(agents.map((agent) => [agent.id, agent]))];
    this.#isLive = watch !== null && isUnfinished(watch.report);
    drawAbove();
    if (isAnother) this.#draw(this.#isLive ? Infinity : 0);
    else this.#draw(wasAtEnd ? Infinity : this.#first);
    if (wasAtEnd) this.#follow();
  }

  showDrafts() {
    const wasAtEnd = this.#isAtEnd;
    this.#drawDrafts();
    if (wasAtEnd) this.#follow();
  }

  get #isAtEnd() {
    const { scrollHeight, scrollTop, clientHeight } = this.#panel;
    return this.#isLive && this.#first >= this.#latest && scrollHeight - scrollTop - clientHeight < NEAR_END;
  }

  /** Cards that are in view must not scroll away. */
  #follow() {
    const panel = this.#panel;
    if (!this.#isLive) panel.scrollTop = 0;
    else if (!this.#needs || byId("run-head").offsetHeight < panel.scrollTop) panel.scrollTop = panel.scrollHeight;
  }

  #drawDrafts() {
    const areWanted = this.#first >= this.#latest && !this.#search.value && ["all", "model"].includes(this.#only.value);
    const all = (areWanted && this.#watch?.drafts) || [];
    const drafts = all.filter((draft) => this.#isChosen(draft) && (draft.text || draft.restart));
    const more = drafts.length - MOST_DRAFTS;
    render(
      byId("drafts"),
      drafts.slice(0, MOST_DRAFTS).map((draft) => draftRow(draft, this.#depthOf(draft))),
      more > 0 && h("li.empty", {}, `${count(more)} more are writing. Choose an agent to read its reply.`),
    );
  }

  get #needs() {
    const report = this.#watch?.report;
    return report ? report.approvals.length + report.waiting_for.length : 0;
  }

  #isChosen = ({ agent }) => this.#agent === null || agent === this.#agent;
  #depthOf = ({ agent }) => this.#agents.get(agent)?.depth ?? 0;

  #draw(first) {
    const from = [this.#watch?.steps, this.#isLive, this.#agent, this.#agents.size, this.#search.value, this.#only.value];
    const turns = Math.min(first, this.#latest) !== Math.min(this.#first, this.#latest);
    if (turns || from.some((each, n) => each !== this.#drawn[n])) this.#drawSteps(first);
    this.#drawn = from;
    this.#drawHead();
    this.#drawDrafts();
  }

  #drawHead() {
    const agent = this.#agents.get(this.#agent);
    render(
      byId("timeline-title"),
      h("h2", {}, agent ? `Steps of ${nameOf(agent.key)}` : "Steps"),
      agent?.actor && button("Inspect", () => this.#actions.inspect(agent.key)),
      this.#agent !== null && button("All agents", () => this.#choose(null)),
      this.#needs > 0 && button(`↑ ${count(this.#needs)} waiting for you`, () => this.#panel.scrollTo(0, 0), "warning"),
    );
    render(byId("lacks"), this.#watch?.lacks.map((lack) => h("li.warning", {}, lack)));
  }

  #drawSteps(first) {
    const words = this.#search.value.toLowerCase().split(/\s+/).filter(Boolean);
    const all = this.#watch?.steps ?? [];
    const steps = all.filter((step) => this.#isChosen(step) && ONLY[this.#only.value](step) && hasAll(step, words));
    this.#latest = Math.max(0, steps.length - PAGE);
    this.#first = first < steps.length ? first : this.#latest;
    const page = steps.slice(this.#first, this.#first + PAGE);
    const can = {
      choose: this.#choose,
      open: (step) => this.#open(step),
      fork: !this.#isLive && ((step) => this.#actions.fork(this.#watch.id, step)),
    };
    render(
      byId("step-list"),
      page.map((step, n) => [
        (n === 0 || day(step.at) !== day(page[n - 1].at)) && h("li.day", { key: `day ${step.id}` }, day(step.at)),
        stepRow(withoutRepeat(step, page.slice(0, n)), this.#depthOf(step), can),
      ]),
      !steps.length && h("li.empty", {}, all.length ? "No step matches." : "No steps."),
    );
    this.#drawPages(steps);
  }

  #drawPages(steps) {
    const [first, latest] = [this.#first, this.#latest];
    const spent = steps.reduce((sum, step) => sum + (step.usage?.cost ?? 0), 0);
    const range = latest > 0 && `${count(first + 1)}–${count(Math.min(steps.length, first + PAGE))} of `;
    const turn = (label, to, isOn) => pageButton(label, isOn && (() => this.#turnTo(to)));
    render(
      byId("step-pages"),
      h("span.quiet", {}, range, plural(steps.length, "step"), spent > 0 && ` · ${cost(spent)}`),
      latest > 0 && [
        turn("First", 0, first > 0),
        turn("Earlier", Math.max(0, first - PAGE), first > 0),
        turn("Later", first + PAGE, first < latest),
      ],
      turn("Latest", Infinity, true),
    );
  }

  #turnTo(first) {
    this.#draw(first);
    if (first === Infinity) this.#panel.scrollTop = this.#panel.scrollHeight;
    else this.#panel.scrollTop = byId("timeline").offsetTop;
  }

  async #open({ id: step }) {
    const { id } = this.#watch;
    try {
      readStep(id, (await perform("steps", { id, step })).steps[0]);
    } catch (error) {
      toast(error.message, "bad");
    }
  }
}

/** An agent's answer is mostly the reply just above it. */
function withoutRepeat(step, above) {
  const repeats = step.kind === "result" && above.findLast((each) => each.agent === step.agent)?.text === step.text;
  return repeats ? { ...step, text: "" } : step;
}

function hasAll({ id, key, kind, name, text, arguments: given, result, error }, words) {
  if (!words.length) return true;
  const all = [id, key, kind, name, text, given, result, error?.kind, error?.message].join("\n").toLowerCase();
  return words.every((word) => all.includes(word));
}
