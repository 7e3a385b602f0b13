// One actor up close: why it waits, down to the cause, and what an operator can do to it.

import { perform } from "./api.js";
import { byId, h, render } from "./dom.js";
import { suppressionsIn } from "./forest.js";
import {
  button, clip, clock, count, duration, facts, isAgent, isSame, nameOf, runOf, status, statusOf, waitOf,
} from "./parts.js";
import { poll } from "./poll.js";
import { costText, tokensText } from "./usage.js";

const LONGEST_TEXT = 2000;

export class Inspector {
  #panel = byId("inspector");
  #subject = null; // its row when it was chosen, since its key may pass to another agent
  #suppressions = [];
  #opener = null;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    this.refresh = poll(
      () => this.#load(),
      (error) => this.#draw(null, h("p.error", {}, error.message)),
    );
  }

  open(actor) {
    if (!this.#panel.contains(document.activeElement)) this.#opener = document.activeElement;
    this.#subject = actor;
    this.#panel.hidden = false;
    this.#draw(null, h("p.empty", {}, "Asking…"));
    this.#panel.focus();
    this.refresh();
  }

  close() {
    if (this.#panel.contains(document.activeElement)) this.#opener?.focus();
    this.#subject = null;
    this.#panel.hidden = true;
  }

  showActors({ actors }) {
    this.#suppressions = suppressionsIn(actors);
  }

  async #load() {
    const subject = this.#subject;
    if (subject === null) return;
    const why = await perform("why", { key: subject.key, prompts: true }).catch((error) => {
      if (error.kind !== "unknown_actor") throw error;
    });
    if (subject !== this.#subject) return;
    const actor = why?.chain[0];
    if (!actor || !isSame(subject, actor)) return this.#draw(!actor && this.#held() && "suppressed", this.#ended(actor));
    if (runOf(actor)) this.#subject = actor;
    this.#draw(statusOf(actor), this.#explanation(why));
  }

  #draw(state, body) {
    const close = button("Close", () => this.close());
    render(
      this.#panel,
      h("header", {}, h("h2", {}, this.#subject?.key), state && status(state), close),
      h("div.body", {}, body),
    );
  }

  #held() {
    return this.#suppressions.find(({ session, target }) => `${session}/${target}` === this.#subject.key);
  }

  #ended(successor) {
    const [held, run] = [this.#held(), runOf(this.#subject)];
    const suppressed = held && `It is suppressed by ${held.suppressor_id}: ${held.reason}.`;
    return [
      h("p", {}, held ? `${suppressed} Release lets it take new tasks, and resumes none that has ended.` : "This actor has ended."),
      h(
        "div.buttons",
        { key: "ended" },
        run && this.#showRun(run),
        held && button("Release", () => this.#actions.release(held.session, held.target)),
        successor && button("Show the one that has its key now", () => this.open(successor)),
      ),
    ];
  }

  #showRun(run) {
    return button("Show run", () => {
      this.close();
      this.#actions.showRun(run);
    });
  }

  /** Nothing can be done to a zombie. */
  #buttons(actor) {
    const { kill, release, restart, suppress } = this.#actions;
    const [run, held] = [runOf(actor), this.#held()];
    return [
      run && this.#showRun(run),
      actor.status !== "zombie" && [
        isAgent(actor) && held && button("Release", () => release(held.session, held.target)),
        isAgent(actor) && !held && button("Suppress", () => suppress(actor)),
        button("Restart", () => restart(actor)),
        button("Kill", () => kill(actor), "danger"),
      ],
    ];
  }

  #explanation({ chain, cause, stack, events }) {
    const [actor] = chain;
    return [
      h("p.cause", { "data-stuck": chain.at(-1).stuck }, cause),
      h("div.buttons", {}, this.#buttons(runOf(actor) ? actor : { ...this.#subject, ...actor })),
      chain.length > 1 && section("Chain of waits", h("ol.chain", {}, chain.map((link) => this.#link(link)))),
      typeof actor.task === "string" && section("Task", h("p.text", {}, clip(actor.task, LONGEST_TEXT))),
      section("State", h("dl.facts", {}, facts(stateOf(actor)))),
      events.length > 0 && section("Last events", h("ol.events", {}, events.map(eventLine))),
      stack.length > 0 && section("Await stack", h("pre", {}, stack.join("\n"))),
    ];
  }

  #link(actor) {
    const name = button(nameOf(actor.key), () => this.open(actor), "link");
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
    Run: runOf(actor),
    ...(isAgent(actor) && {
      Depth: actor.depth,
      Layer: actor.layer,
      Tokens: tokensText(actor.tokens, { goesOn: true }),
      Cost: costText(actor.cost, actor.tokens, { goesOn: true }),
    }),
  };
}

function eventLine({ at, key, type, data }) {
  const about = data.error?.message ?? data.name ?? data.reason ?? data.model ?? data.models?.[0] ?? "";
  return h("li", {}, h("time", {}, clock(at)), `${nameOf(key)} ${type} `, h("span.quiet", {}, clip(about, 200)));
}
