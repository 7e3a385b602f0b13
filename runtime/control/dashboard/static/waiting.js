// The cards of a workflow's questions, unknown outcomes and divergences.

import { ifAimed } from "./aim.js";
import { h } from "./dom.js";
import { clip, nameOf } from "./parts.js";

const LONGEST_CAUSE = 400;
const CARDS = { question, outcome_unknown: outcomeUnknown, diverged };

// A foreign program's divergences, by how their ids begin. Each choice has its verb and what follows from it.
const OF_A_PROGRAM = Object.entries({
  "conversation.changed.": {
    reuse: ["Go on without it", "The model gets the tool's recorded result. The program does not hear of the call."],
    retry: ["Run it again", "The program hears the call again, so the tool takes effect twice."],
  },
  "conversation.rewritten": {
    reuse: ["Take it as the same", "The model is told of the recorded tool calls, which do not run again."],
    retry: ["Take it as another", "If it was the same conversation, its tools may run again."],
  },
  "conversation.": {
    reuse: ["Take it as the same", "The model is told of the recorded tool calls, which do not run again."],
    retry: ["Begin anew", "The recorded conversation is forgotten, so its tools may run again."],
  },
});

export function choicesOfProgram({ kind, id }) {
  return kind === "diverged" ? OF_A_PROGRAM.find(([start]) => id.startsWith(start))?.[1] : undefined;
}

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

function diverged(waiting, { retry, reuse, giveResult }) {
  const { message, call, instead, result_schema: schema } = waiting;
  const choices = choicesOfProgram(waiting);
  return [
    ` has diverged: ${clip(message, LONGEST_CAUSE)}`,
    [`recorded: ${call}`, `now: ${instead ?? "no call in its place"}`],
    [
      [`${choices?.retry[0] ?? "Forget it"}…`, retry],
      schema && ["Give a result…", giveResult],
      instead && [`${choices?.reuse[0] ?? "Reuse its result"}…`, reuse, "primary"],
    ],
  ];
}
