// What an operator can do to the runtime. Whatever cannot be undone asks first.

import { perform } from "./api.js";
import { askForValue, confirm, toast } from "./dialogs.js";
import { clip, isAgent, runOf } from "./parts.js";
import { choicesOfProgram } from "./waiting.js";

const LONGEST_ARGUMENTS = 600;
const ONLY_WAITS = new Set(["waiting", "outcome_unknown", "diverged", "sleeping", "receiving"]);

export function commands(onChange) {
  async function send(operation, parameters) {
    try {
      const answer = await perform(operation, parameters);
      if (answer.message) toast(answer.message, "good");
      else toast([`run ${answer.id} is ${answer.status}`, ...answer.warnings].join("; "), answer.warnings.length ? "warn" : "good");
    } catch (error) {
      toast(error.message.replace(/^[a-z](?=[a-z]* )/, (first) => first.toUpperCase()), "bad");
    }
    onChange();
  }

  /** A refusal leaves the dialog open, with what was typed. */
  async function sendTyped(operation, parameters, question) {
    // Parsed and written again, a long number would lose digits.
    const withValue = (json) => `{"value":${json},${JSON.stringify(parameters).slice(1)}`;
    const submit = ({ text, json }) => perform(operation, json ? withValue(json) : { ...parameters, text });
    const answer = await askForValue(question, submit);
    if (answer) toast(answer.message, "good");
    onChange();
  }

  async function sendIfSure(operation, parameters, question) {
    const reason = await confirm(question);
    if (reason !== null) await send(operation, reason ? { ...parameters, reason } : parameters);
  }

  const cancel = (id) =>
    sendIfSure("cancel", { id }, {
      title: `Cancel run ${id}?`,
      explanation: `Its agents stop, and the run ends for good.

A plain def tool that has begun cannot be stopped, and may still take effect. The run will say so.`,
      verb: "Cancel run",
    });

  /** For a kill or a restart, which is no way out of a call that will only be made again. */
  function interrupt(operation, actor, verb, explanation) {
    const other = isAgent(actor) && actor.repeats && { verb: "Cancel the run…", act: () => cancel(actor.run) };
    return sendIfSure(operation, { key: actor.key, ...identityOf(actor) }, {
      title: `${verb} ${actor.key}?`,
      explanation: [explanation, fateOfCall(actor)].filter(Boolean).join("\n\n"),
      verb,
      other,
    });
  }

  return {
    cancel,
    approve: (id, call) => send("approve", { id, call_id: call.id }),
    approveChanged: async (id, call) => {
      const question = {
        title: `Approve ${call.name} with other arguments`,
        about: `It asked for ${call.name}(${call.arguments})`,
        label: "All the arguments to run it with",
        verb: "Approve",
        onlyJson: true,
        initial: call.arguments,
      };
      // They go as text, so that a long number keeps its digits.
      const answer = await askForValue(question, ({ json }) => perform("approve", { id, call_id: call.id, arguments: json }));
      if (answer) toast(answer.message, "good");
      onChange();
    },
    decide: (run, { id }, text) => send("send", { run, question: id, text }),
    answer: (run, { id, prompt }) =>
      sendTyped("send", { run, question: id }, { title: "Answer", about: prompt, verb: "Send", onlyJson: false }),
    giveResult: (id, { id: step, call, result_schema: schema }) =>
      sendTyped("resolve", { id, step, action: "result" }, {
        title: "What did the step return?",
        about: schema ? `${call}\nreturns ${JSON.stringify(schema)}` : call,
        verb: "Go on",
        onlyJson: true,
      }),
    retry: (id, { id: step, kind, call, instead }) =>
      sendIfSure("resolve", { id, step, action: "retry" }, ofProgram({ kind, id: step }, "retry") ?? (kind === "diverged" ? {
        title: "Forget the recorded call?",
        explanation: `What ${call} did is not undone${instead ? `, and ${instead} is run as well` : ""}.`,
        verb: "Forget it",
      } : {
        title: "Run the step again?",
        explanation: `If ${call} did take effect, it takes effect twice.`,
        verb: "Run again",
      })),
    reuse: (id, { id: step, kind, call, instead }) =>
      sendIfSure("resolve", { id, step, action: "reuse" }, ofProgram({ kind, id: step }, "reuse") ?? {
        title: "Reuse the recorded result?",
        explanation: `${instead} is not run, and gets the result of ${call}.`,
        verb: "Reuse",
      }),
    release: (session, target) => send("release", { session, target }),
    deny: (id, call) =>
      sendIfSure("deny", { id, call_id: call.id }, {
        title: `Deny ${call.name}?`,
        explanation: `${clip(call.arguments, LONGEST_ARGUMENTS)}\n\nThe tool is not run. The model reads your reason, and goes on.`,
        verb: "Deny",
        asksReason: true,
      }),
    kill: (actor) => interrupt("kill", actor, "Kill", "It ends at once, and its supervisor treats that as a crash."),
    restart: (actor) => interrupt("restart", actor, "Restart", "It stops in good order, with all below it, and is started again."),
    suppress: (actor) =>
      sendIfSure("suppress", { session: actor.session, target: `${actor.role}/${actor.index}`, ...identityOf(actor) }, {
        title: `Suppress ${actor.key}?`,
        explanation: `${fateOfTask(actor)}\n\nIt takes no other task for three turns of its session, or until Release.`,
        verb: "Suppress",
        asksReason: true,
      }),
  };
}

/** A key passes to another agent once its own has ended. */
const identityOf = (actor) => (runOf(actor) ? { run: runOf(actor), task_id: actor.task_id } : {});

function fateOfCall(actor) {
  if (!isAgent(actor)) return null;
  if (actor.repeats) {
    return `It will then run ${actor.repeats.join(", ")} again, being idempotent, and may hang again. To end that, cancel the run.`;
  }
  return actor.status === "tool" && `It will not run ${actor.waiting_on} again: the outcome will be unknown.`;
}

function fateOfTask({ status, needs, waiting_on: wait }) {
  if (ONLY_WAITS.has(status)) {
    const withdrawn = needs ? ", and what it asks is withdrawn" : "";
    return `It only waits, so its task ends now, as suppressed${withdrawn}. Release will not resume that task.`;
  }
  const call = wait ? `What it has under way goes on (${wait})` : "Its present step goes on";
  return `${call}, and then its task ends, as suppressed. Release before then lets it carry on; after that, Release resumes nothing.`;
}

function ofProgram(waiting, action) {
  const [verb, explanation] = choicesOfProgram(waiting)?.[action] ?? [];
  return verb && { title: `${verb}?`, explanation, verb };
}
