// What an operator can do to the runtime. Whatever cannot be undone asks first.

import { perform } from "./api.js";
import { askForValue, confirm, toast } from "./dialogs.js";

export function commands(onChange) {
  async function send(operation, parameters) {
    try {
      const answer = await perform(operation, parameters);
      toast(answer.message ?? `run ${answer.id} is ${answer.status}`, "good");
    } catch (error) {
      toast(error.message, "bad");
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

  return {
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
      sendIfSure("resolve", { id, step, action: "retry" }, kind === "diverged" ? {
        title: "Forget the recorded call?",
        explanation: `What ${call} did is not undone${instead ? `, and ${instead} is run as well` : ""}.`,
        verb: "Forget it",
      } : {
        title: "Run the step again?",
        explanation: `If ${call} did take effect, it takes effect twice.`,
        verb: "Run again",
      }),
    reuse: (id, { id: step, call, instead }) =>
      sendIfSure("resolve", { id, step, action: "reuse" }, {
        title: "Reuse the recorded result?",
        explanation: `${instead} is not run, and gets the result of ${call}.`,
        verb: "Reuse",
      }),
    release: (session, target) => send("release", { session, target }),
    deny: (id, call) =>
      sendIfSure("deny", { id, call_id: call.id }, {
        title: `Deny ${call.name}?`,
        explanation: "The tool is not run. The model reads your reason, and goes on.",
        verb: "Deny",
        asksReason: true,
      }),
    cancel: (id) =>
      sendIfSure("cancel", { id }, {
        title: `Cancel run ${id}?`,
        explanation: "All its agents stop, and the run ends for good.",
        verb: "Cancel run",
      }),
    kill: (key) =>
      sendIfSure("kill", { key }, {
        title: `Kill ${key}?`,
        explanation: "It ends at once, and its supervisor treats that as a crash.",
        verb: "Kill",
      }),
    restart: (key) =>
      sendIfSure("restart", { key }, {
        title: `Restart ${key}?`,
        explanation: "It stops in good order, with all below it, and is started again.",
        verb: "Restart",
      }),
    suppress: ({ key, session, role, index }) =>
      sendIfSure("suppress", { session, target: `${role}/${index}` }, {
        title: `Suppress ${key}?`,
        explanation: "Its task ends at its next step, and it takes no other for three turns of its session.",
        verb: "Suppress",
        asksReason: true,
      }),
  };
}
