// Asking the operator, and telling them what came of it.

import { perform } from "./api.js";
import { byId, h, render } from "./dom.js";

const [TOAST_MS, MS_PER_CHARACTER] = [6000, 60];

/** Resolves to the reason typed, which may be "", or to null if the operator backs out or takes the `other` way. */
export function confirm({ title, explanation, verb, asksReason = false, other }) {
  const dialog = byId("confirm-dialog");
  const form = dialog.querySelector("form");
  form.reset();
  render(form.querySelector("h2"), title);
  render(form.querySelector("p"), explanation);
  render(form.go, verb);
  form.querySelector("label").hidden = !asksReason;
  form.other.hidden = !other;
  render(form.other, other?.verb);
  form.other.onclick = () => {
    dialog.close();
    other.act();
  };
  return ask(dialog, async () => form.reason.value.trim());
}

/** Resolves to the run that was started, or to null. What was typed stays until a run is accepted. */
export async function askForTask() {
  const dialog = byId("task-dialog");
  const form = dialog.querySelector("form");
  const complain = (error) => render(form.querySelector(".error"), error?.message);
  complain(null);
  perform("models").then(({ models }) => render(form.to, choices(models)), complain);
  // If an answer is lost, pressing Start again finds the same run. A changed form is another run.
  let id = newRunId();
  form.oninput = () => (id = newRunId());
  return ask(dialog, async () => {
    const [kind, name] = JSON.parse(form.to.value || "[]");
    const request = { id, task: form.task.value, session: form.session.value.trim() || null };
    try {
      const run = await perform("submit", kind ? { ...request, [kind]: name } : request);
      form.task.value = form.session.value = "";
      return run;
    } catch (error) {
      complain(error);
      return null;
    }
  });
}

/** Resolves to what `submit` gave, or to null. It gets what was typed, as `{text}` or `{json}`. */
export function askForValue({ title, about, verb, onlyJson, label = "Value", initial = "" }, submit) {
  const dialog = byId("value-dialog");
  const form = dialog.querySelector("form");
  const complain = (error) => render(form.querySelector(".error"), error?.message);
  form.reset();
  complain(null);
  render(form.querySelector("h2"), title);
  render(form.querySelector("pre"), about);
  render(form.go, verb);
  form.given.previousSibling.textContent = onlyJson ? `${label}, as JSON` : label;
  form.given.value = initial;
  form.json.checked = form.json.parentElement.hidden = form.querySelector(".quiet").hidden = onlyJson;
  return ask(dialog, async () => {
    const text = form.given.value;
    try {
      return await submit(form.json.checked ? { json: checkedJson(text) } : { text });
    } catch (error) {
      complain(error);
      return null;
    }
  });
}

function checkedJson(text) {
  try {
    JSON.parse(text);
  } catch {
    throw new Error('That is not JSON. Write true, 12, null, {"a": 1}, or "text" with its quotes.');
  }
  return text;
}

export function toast(message, tone) {
  const note = h("p.panel", { "data-tone": tone }, message);
  byId("toast").replaceChildren(note);
  setTimeout(() => note.remove(), Math.max(TOAST_MS, message.length * MS_PER_CHARACTER));
}

/** The dialog stays open for as long as `answer` gives null. */
export function ask(dialog, answer) {
  const form = dialog.querySelector("form");
  dialog.showModal();
  return new Promise((resolve) => {
    dialog.onclose = () => dialog.open || resolve(null);
    form.close.onclick = () => dialog.close();
    form.onkeydown = (event) => {
      if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
    };
    form.onsubmit = async (event) => {
      event.preventDefault();
      const given = await answer();
      if (given === null) return;
      resolve(given);
      dialog.close();
    };
  });
}

function choices(models) {
  const option = ({ kind, name, description }) =>
    h("option", { key: name, value: JSON.stringify([kind, name]), title: description }, name);
  const group = (label, kind) => h("optgroup", { label }, models.filter((model) => model.kind === kind).map(option));
  return [group("Teams", "team"), group("Roles", "role")];
}

export function newRunId() {
  const bytes = crypto.getRandomValues(new Uint8Array(6));
  return `r-${Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("")}`;
}
