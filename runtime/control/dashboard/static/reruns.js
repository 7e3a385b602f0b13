// Taking a past run further: retry, fork and export.

import { fetchFile, perform } from "./api.js";
import { ask, newRunId, toast } from "./dialogs.js";
import { byId, render } from "./dom.js";
import { nameOf } from "./parts.js";
import { download } from "./text.js";

/** `onStart` is given the new run's id. */
export function reruns(onStart) {
  /** A refusal leaves the dialog open, with what was typed. */
  async function start(operation, title, fixed) {
    const dialog = byId(`${operation}-dialog`);
    const form = dialog.querySelector("form");
    const complain = (error) => render(form.querySelector(".error"), error?.message);
    form.reset();
    complain(null);
    render(form.querySelector("h2"), title);
    const run = await ask(dialog, async () => {
      const typed = [...new FormData(form)].filter(([, value]) => value.trim());
      try {
        return await perform(operation, { ...Object.fromEntries(typed), ...fixed() });
      } catch (error) {
        complain(error);
        return null;
      }
    });
    if (!run) return;
    if (run.warnings.length) toast(run.warnings.join("; "), "warn");
    onStart(run.id);
  }

  return {
    retryRun: (id) => start("retry", `Retry run ${id}?`, () => ({ id })),
    fork(id, step) {
      // If an answer is lost, pressing Fork again finds the same run. A changed form is another run.
      let fork = newRunId();
      byId("fork-dialog").oninput = () => (fork = newRunId());
      const title = `Fork ${nameOf(step.key)} before step ${step.id} (${[step.kind, step.name].join(" ").trim()})`;
      return start("fork", title, () => ({ id, step: step.id, new_id: fork }));
    },
    async exportRun(id) {
      try {
        download(await fetchFile("export", { id }), `${id}.json`);
      } catch (error) {
        toast(error.message, "bad");
      }
    },
  };
}
