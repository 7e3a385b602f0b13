// How far the page can be trusted: the runtime's condition as last heard, and how long ago that was.

import { byId, render } from "./dom.js";
import { duration, toneOf } from "./parts.js";

const [STALE_AFTER, SILENT_AFTER] = [3, 5]; // seconds

const now = () => Date.now() / 1000; // unlike performance.now(), it goes on while a laptop sleeps

export class Freshness {
  #heard = { condition: "connecting" };
  #dataAt = null;
  #askedAt = null;

  constructor() {
    setInterval(() => this.#draw(), 1000);
  }

  /** `load` gives the condition and any message. Its data counts as being as old as the request. */
  async during(load) {
    this.#askedAt = now();
    try {
      this.#heard = await load();
      this.#dataAt = this.#askedAt;
    } catch (error) {
      this.#heard = { condition: "offline", message: `This is out of date: ${error.message}.` };
      throw error;
    } finally {
      this.#askedAt = null;
      this.#draw();
    }
  }

  #draw() {
    const since = (moment) => (moment === null ? 0 : now() - moment);
    const [age, silence] = [since(this.#dataAt), since(this.#askedAt)];
    let { condition, message } = this.#heard;
    if (silence >= SILENT_AFTER && condition !== "offline") {
      [condition, message] = ["offline", `This is out of date: the runtime has not answered for ${duration(silence)}.`];
    } else if (age >= STALE_AFTER && condition === "live") condition = "stale";
    byId("app").dataset.condition = condition;
    byId("connection").dataset.tone = toneOf(condition);
    render(byId("connection"), condition);
    render(byId("age"), age >= STALE_AFTER && `${age < 10 ? `${Math.floor(age)}s` : duration(age)} old`);
    byId("banner").hidden = !message;
    render(byId("banner"), message);
  }
}
