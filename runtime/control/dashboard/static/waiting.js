// The cards of a workflow's questions, unknown outcomes and divergences.

import { ifAimed } from "./aim.js";
import { h } from "./dom.js";
import { clip, nameOf } from "./parts.js";

const LONGEST_CAUSE = 400;
const CARDS = { question, outcome_unknown: outcomeUnknown, diverged };

export function waitingCard(run, waiting, actions) {
  const [heading, texts, choices] = CARDS[waiting.kind](waiting, actions);
  const choice = ([label, act, kind]) => [label, ifAimed(() => act(run, waiting)), kind];
  return {
    key: JSON.stringify([run, waiting.id, waiting.message]),
    kind: waiting.kind,
    heading: () => [h("strong", {}, nameOf(waiting.key)), heading],
    body: () => texts.map((text) => h("pre", {}, text)),
    choices: choices.filter(Boolean).map(choice),
  };
}

function question({ prompt, topic, deadline }, { decide, answer }) {
  const until = deadline ? `, until ${new Date(deadline * 1000).toLocaleString("en-GB")}` : "";
  return [
    ` asks${topic === null ? "" : ` on topic ${topic}`}${until}`,
    [prompt],
    [
      ["No", (run, waiting) => decide(run, waiting, "no")],
      ["Yes", (run, waiting) => decide(run, waiting, "yes")],
      ["Answer…", answer, "primary"],
    ],
  ];
}

function outcomeUnknown({ call }, { giveResult, retry }) {
  return [
    " was cut off in a step, which may or may not have taken effect",
    [call],
    [["Run again…", retry], ["Give its result…", giveResult, "primary"]],
  ];
}

function diverged({ message, call, instead, result_schema: schema }, { retry, reuse, giveResult }) {
  return [
    ` has diverged: ${clip(message, LONGEST_CAUSE)}`,
    [`recorded: ${call}`, `now: ${instead ?? "no call in its place"}`],
    [["Forget it…", retry], schema && ["Give a result…", giveResult], instead && ["Reuse its result…", reuse, "primary"]],
  ];
}
