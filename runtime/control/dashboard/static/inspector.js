// One actor up close: why it waits, down to the cause, and what an operator can do to it.

import { perform } from "./api.js";
import { byId, h, render } from "./dom.js";
import {
  button, clip, clock, cost, count, duration, facts, isAgent, nameOf, status, statusOf, waitOf,
} from "./parts.js";
import { poll } from "./poll.js";

const LONGEST_TEXT = 2000;

export class Inspector {
  #panel = byId("inspector");
  #key = null;
  #opener = null;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    this.refresh = poll(
      () => this.#load(),
      (error) => this.#draw(null, h("p.error", {}, error.message)),
    );
  }

  open(key) {
    if (!this.#panel.contains(document.activeElement)) this.#opener = document.activeElement;
    this.#key = key;
    this.#panel.hidden = false;
    this.#draw(null, h("p.empty", {}, "Asking…"));
    this.#panel.focus();
    this.refresh();
  }

  close() {
    if (this.#panel.contains(document.activeElement)) this.#opener?.focus();
    this.#key = null;
    this.#panel.hidden = true;
  }

  async #load() {
    const key = this.#key;
    if (key === null) return;
    const why = await perform("why", { key, prompts: true }).catch((error) => {
      if (error.kind !== "unknown_actor") throw error;
    });
    if (key !== this.#key) return;
    if (why) this.#draw(why.chain[0], this.#explanation(why));
    else this.#draw(null, h("p.empty", {}, "This actor has ended."));
  }

  #draw(actor, body) {
    const close = button("Close", () => this.close());
    render(
      this.#panel,
      h("header", {}, h("h2", {}, this.#key), actor && status(statusOf(actor)), close),
      h("div.body", {}, body),
    );
  }

  #explanation({ chain, cause, stack, events }) {
    const [actor] = chain;
    const { kill, restart, suppress } = this.#actions;
    const showRun = () => {
      this.close();
      this.#actions.showRun(actor.run);
    };
    return [
      h("p.cause", { "data-stuck": chain.at(-1).stuck }, cause),
      h(
        "div.buttons",
        {},
        isAgent(actor) && button("Show run", showRun),
        isAgent(actor) && button("Suppress", () => suppress(actor)),
        button("Restart", () => restart(actor.key)),
        button("Kill", () => kill(actor.key), "danger"),
      ),
      chain.length > 1 && section("Chain of waits", h("ol.chain", {}, chain.map((link) => this.#link(link)))),
      typeof actor.task === "string" && section("Task", h("p.text", {}, clip(actor.task, LONGEST_TEXT))),
      section("State", h("dl.facts", {}, facts(stateOf(actor)))),
      events.length > 0 && section("Last events", h("ol.events", {}, events.map(eventLine))),
      stack.length > 0 && section("Await stack", h("pre", {}, stack.join("\n"))),
    ];
  }

  #link(actor) {
    const name = button(nameOf(actor.key), () => this.open(actor.key), "link");
    return h("li", { key: actor.key }, name, h("span.detail", {}, waitOf(actor)), status(statusOf(actor)));
  }
}

const section = (title, content) => h("section", { key: title }, h("h3", {}, title), content);

function stateOf(actor) {
  return {
    Class: actor.type,
    Worker: actor.worker,
    Supervisor: actor.parent,
    Status: actor.status,
    Parked: actor.parked && "Its run only waits, and has left memory",
    Function: actor.function,
    Handling: actor.handler,
    "Last progress": `${duration(actor.idle)} ago`,
    Mailbox: `${count(actor.mailbox)} of ${count(actor.capacity)}`,
    Dropped: actor.dropped || null,
    Restarts: actor.restarts,
    "Last exit": actor.last_exit && clip(actor.last_exit, LONGEST_TEXT),
    ...(isAgent(actor) && {
      Run: actor.run,
      Depth: actor.depth,
      Layer: actor.layer,
      Tokens: count(actor.tokens),
      Cost: cost(actor.cost),
    }),
  };
}

function eventLine({ at, key, type, data }) {
  const about = data.error?.message ?? data.name ?? data.reason ?? data.model ?? data.models?.[0] ?? "";
  return h("li", {}, h("time", {}, clock(at)), `${nameOf(key)} ${type} `, h("span.quiet", {}, clip(about, 200)));
}
