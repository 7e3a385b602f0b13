// Keeps up with one run: its report by polling, and its output from the event stream.

import { follow, perform } from "./api.js";
import { isUnfinished } from "./parts.js";
import { pause, sleep, whenVisible } from "./poll.js";
import { Transcript } from "./transcript.js";

export class Watch {
  report = null;
  transcript = new Transcript();
  #stopped = new AbortController();
  #lapses = 1; // times when agents may have finished unheard, which the next report makes up for
  #madeUp = 0;
  #onOutput;
  #onEnd;

  constructor(id, onOutput, onEnd) {
    this.id = id;
    this.#onOutput = onOutput;
    this.#onEnd = onEnd;
    this.#listen();
  }

  stop() {
    this.#stopped.abort();
  }

  async load() {
    if (this.report && !isUnfinished(this.report) && this.#madeUp === this.#lapses) return;
    const lapses = this.#lapses;
    this.report = await perform("show", { id: this.id });
    if (this.#madeUp === lapses) return;
    this.#madeUp = lapses;
    const finished = this.report.agents.filter((agent) => !isUnfinished(agent));
    for (const agent of finished.sort((a, b) => a.finished_at - b.finished_at)) {
      this.transcript.settle({ task: agent.id, key: agent.key, depth: agent.depth }, agent);
    }
  }

  async #listen() {
    for (let failures = 0; !this.#stopped.signal.aborted; ) {
      await whenVisible();
      // A browser has six connections for all its tabs on one server, so a hidden tab gives its own up.
      const hidden = new AbortController();
      document.addEventListener("visibilitychange", () => hidden.abort(), { signal: hidden.signal });
      try {
        for await (const event of follow({ run: this.id }, AbortSignal.any([this.#stopped.signal, hidden.signal]))) {
          failures = 0;
          if (event.type === "gap" || event.type === "run_finished") this.#lapses += 1;
          if (event.type === "run_finished") return this.#onEnd();
          this.transcript.apply(event);
          this.#onOutput();
        }
      } catch {
        // The banner tells of a lost connection, and we try again.
      } finally {
        hidden.abort();
      }
      this.transcript.interrupt();
      await sleep(pause(0, failures++));
      this.#lapses += 1;
    }
  }
}
