// Keeps up with one run. Its report and its steps are read from the journal, so they are the same whenever the page
// looks. Only the replies that are still being written come from the event stream.

import { follow, perform } from "./api.js";
import { isUnfinished } from "./parts.js";
import { pause, sleep, whenVisible } from "./poll.js";

const CHARS = 1500; // of each of a step's texts; the rest is fetched when it is asked for
const ENDED_MS = 5000; // between reports of a run that has ended, which may yet be retried, forked or erased
const TYPES = ["text", "reset", "model_started", "model_finished", "run_finished"];

export class Watch {
  report = null;
  /** In the order of the journal. The array is replaced whenever a step comes or changes. */
  steps = [];
  lacks = [];
  #byId = new Map();
  #cursor = 0;
  #drafts = [];
  #over = new Map(); // by agent: the `seq` of its latest reply or result
  #isWhole = false;
  #readAt = 0;
  #listening = null;
  #stopped = new AbortController();
  #onDraft;
  #onEnd;

  constructor(id, onDraft, onEnd) {
    this.id = id;
    this.#onDraft = onDraft;
    this.#onEnd = onEnd;
  }

  /** The replies that have no step yet, each with `agent`, `key`, `text`, and the cause of any `restart`. */
  get drafts() {
    return this.#drafts.filter((draft) => !this.#hasStep(draft));
  }

  stop() {
    this.#stopped.abort();
  }

  async load() {
    if (this.#isWhole && Date.now() - this.#readAt < ENDED_MS) return;
    const report = await perform("show", { id: this.id });
    try {
      if (!this.#isWhole) await this.#loadSteps(); // after the report, so that a run that has ended there has them all
    } finally {
      [this.report, this.#readAt] = [report, Date.now()];
    }
    this.#isWhole = !isUnfinished(report);
    this.#drafts = this.#isWhole ? [] : this.drafts;
    if (this.#isWhole) this.stop();
    else this.#listening ??= this.#listen();
  }

  async #loadSteps() {
    let page;
    do {
      page = await perform("steps", { id: this.id, after: this.#cursor, chars: CHARS });
      if (page.reset) [this.#byId, this.#over] = [new Map(), new Map()];
      for (const step of page.steps) {
        this.#byId.set(step.id, step);
        if (endsDraft(step)) this.#over.set(step.agent, Math.max(step.seq, this.#over.get(step.agent) ?? 0));
      }
      if (page.reset || page.steps.length) this.steps = [...this.#byId.values()].sort((a, b) => a.seq - b.seq);
      [this.#cursor, this.lacks] = [page.cursor, page.lacks];
    } while (page.more && !this.#stopped.signal.aborted);
  }

  #hasStep({ agent, after }) {
    return this.#over.get(agent) > after;
  }

  async #listen() {
    for (let failures = 0; !this.#stopped.signal.aborted; ) {
      await whenVisible();
      // A browser has six connections for all its tabs on one server, so a hidden tab gives its own up.
      const hidden = new AbortController();
      document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
      try {
        let after = this.#cursor;
        const signal = AbortSignal.any([this.#stopped.signal, hidden.signal]);
        for await (const event of follow({ run: this.id, after, types: TYPES }, signal)) {
          failures = 0;
          if (event.type === "run_finished") return this.#onEnd();
          after = event.seq ?? after;
          if (event.task) this.#hear(event, after);
          this.#onDraft();
        }
      } catch {
        // The banner tells of a lost connection, and we try again.
      } finally {
        hidden.abort();
      }
      this.#drafts = []; // the next stream gives each from its start
      await sleep(pause(0, failures++));
    }
  }

  #hear({ type, task: agent, key, data }, after) {
    let draft = this.#drafts.findLast((each) => each.agent === agent && each.streaming);
    if (!draft) this.#drafts.push((draft = { agent, key, after, text: "", streaming: true }));
    if (type === "text") draft.text += data.text;
    if (type === "reset") Object.assign(draft, { text: "", restart: draft.text && data.reason });
    if (type === "model_finished") Object.assign(draft, { streaming: false, after: after - 1 });
    else draft.after = after;
  }
}

const endsDraft = ({ kind, details }) => kind === "result" || (kind === "model" && "stop" in details);
