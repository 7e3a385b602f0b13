// What a run needs from a person, as cards. Every action names its card's id, so it can reach no other.

import { ifAimed, isAimedAt, notePlaces } from "./aim.js";
import { argumentList } from "./arguments.js";
import { h } from "./dom.js";
import { button, count, isUnfinished, nameOf } from "./parts.js";
import { waitingCard } from "./waiting.js";

const MOST_CLOSED = 50;

let shown = { run: null, cards: new Map() };

/** A new card goes last. One that has closed keeps its place while the operator may be about to click on another. */
export function cards(report, actions) {
  const open = new Map(openCards(report, actions).map((card) => [card.key, card]));
  const list = document.querySelector(".approvals");
  const before = shown.run === report.id ? [...shown.cards] : [];
  const holds = list && isAimedAt(list) && isUnfinished(report) && before.length <= open.size + MOST_CLOSED;
  shown = { run: report.id, cards: new Map([...before.filter(([key]) => holds || open.has(key)), ...open]) };
  queueMicrotask(notePlaces);
  return h(
    "div.approvals",
    { key: "cards" },
    shown.cards.size > 0 && h("h3", { role: "status" }, tally(report)),
    [...shown.cards.values()].map((card) => cardView(card, open.has(card.key))),
  );
}

function openCards(report, actions) {
  const { id, agents, approvals, waiting_for: waiting } = report;
  const askers = new Map(agents.flatMap((agent) => agent.approvals.map((call) => [call, agent.key])));
  return [
    ...approvals.map((call) => approvalCard(report, call, askers.get(call.id), actions)),
    ...waiting.map((each) => waitingCard(id, each, actions)),
  ];
}

function approvalCard({ id: run, origin, unread }, call, agent, { approve, approveChanged, deny }) {
  return {
    key: JSON.stringify([run, call.id, call.name, call.arguments]),
    kind: "approval",
    heading: () => [h("strong", {}, call.name), " needs approval", h("span.quiet", {}, ` for ${nameOf(agent)}`)],
    body: () => [
      argumentList(call.arguments),
      origin?.guarded.includes(call.name) &&
        h("p.warning", {}, `A related run has already run ${call.name}. Approving may repeat its effect.`),
      unread.length > 0 && h("p.warning", { role: "alert" }, "Unread by the run, and may withdraw this:"),
      unread.map(({ text }) => h("blockquote.unread", {}, text)),
    ],
    choices: [
      ["Deny", () => deny(run, call)],
      ["Change…", () => approveChanged(run, call)],
      ["Approve", ifAimed(() => approve(run, call)), "primary"],
    ],
  };
}

/** A closed card keeps its buttons, unseen, and so its size. */
function cardView({ key, kind, heading, body, choices }, isOpen) {
  return h(
    isOpen ? "div.card.approval" : "div.card.closed",
    { key, "data-card": kind },
    h("div", {}, h("p", {}, heading()), body()),
    h("div.buttons", {}, choices.map((choice) => button(...choice)), !isOpen && h("span.quiet", {}, "No longer waits")),
  );
}

function tally({ approvals, waiting_for: waiting }) {
  const questions = waiting.filter((each) => each.kind === "question").length;
  const part = (number, noun, what) => number > 0 && `${count(number)} ${noun}${number === 1 ? " waits" : "s wait"} for ${what}`;
  const parts = [
    part(approvals.length, "call", "approval"),
    part(questions, "question", "an answer"),
    part(waiting.length - questions, "step", "a decision"),
  ];
  return parts.filter(Boolean).join(" · ") || "Nothing waits";
}
