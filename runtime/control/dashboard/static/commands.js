// What an operator can do to the runtime. Whatever cannot be undone asks first.

import { perform } from "./api.js";
import { confirm, toast } from "./dialogs.js";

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

  async function sendIfSure(operation, parameters, question) {
    const reason = await confirm(question);
    if (reason !== null) await send(operation, reason ? { ...parameters, reason } : parameters);
  }

  return {
    approve: (id, call) => send("approve", { id, call_id: call.id }),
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
