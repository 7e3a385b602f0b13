// One step: its row in the timeline, and all of it in the reader.

import { h } from "./dom.js";
import { button, clock, cost, count, depthColour, duration, facts, nameOf, status, tokensOf, when } from "./parts.js";
import { copyAndDownload, excerpt, passage, read } from "./text.js";

const SHOWN = { chars: 1200, lines: 8 };
const LONGEST_DRAFT = 20_000;
const TROUBLE = new Set(["crash", "warning", "cancel", "correction"]);
const FORKABLE = new Set(["task", "model", "tool", "step", "approval", "question", "correction", "message", "result"]);
const TEXT_IS = { task: "Task", model: "Reply", approval: "Reason", question: "Question", step: "Call", result: "Answer" };

export const isTrouble = (step) => TROUBLE.has(step.kind) || hasFailed(step) || isDenied(step);

const hasFailed = (step) => step.kind !== "task" && ["failed", "unknown"].includes(step.status);
const isDenied = (step) => step.kind === "approval" && step.details.approved === false;
const isReply = (step) => step.kind !== "model" || step.details.purpose === "answer";
const isForkable = (step) => step.key !== null && FORKABLE.has(step.kind) && isReply(step);
const agentName = (key) => (key ? nameOf(key) : "coordinator");
const attached = ({ name, media_type: type, size }) => `${name} (${type}, ${count(size)} bytes)`.trim();
export const attachments = (references = []) => references.map(attached).join(", ");

/** `can` has `choose`, `open`, and `fork` once the run has ended. */
export function stepRow(step, depth, can) {
  const { kept_from: keptFrom, until } = step.details;
  const open = () => can.open(step);
  const field = (label, selector, text, length) =>
    text && labelled(label, excerpt(selector, text, { ...SHOWN, length, open }));
  return h(
    "li.step",
    { key: step.id, "data-id": step.id, "data-kind": step.kind, "data-trouble": isTrouble(step), style: depthColour(depth) },
    h("time", { title: when(step.at) }, clock(step.at)),
    h(
      "div",
      {},
      h(
        "header",
        {},
        h("button.link.name", { title: "Show only this agent", onclick: () => can.choose(step.agent) }, agentName(step.key)),
        h("span.kind", {}, isReply(step) ? step.kind : `model (${step.details.purpose})`),
        !["task", "result"].includes(step.kind) && step.name && h("strong", {}, step.name),
        outcome(step),
        keptFrom && h("span.kept", { title: `Copied from run ${keptFrom}, and not done again` }, "kept"),
        h("span.measures", {}, measures(step).join(" · ")),
        button(step.kind === "model" ? "Request" : "Open", open, "link"),
        can.fork && isForkable(step) && button("Fork…", () => can.fork(step), "link"),
      ),
      field("with", "pre", step.arguments === "{}" ? "" : step.arguments, step.cut.arguments),
      step.kind === "approval" && field("changed to", "pre", step.details.arguments),
      field(step.kind === "approval" ? "reason" : "", "p.text", step.text, step.cut.text),
      field(step.kind === "question" ? "answer" : "gave", "pre", step.result, step.cut.result),
      field("until", "p.text", step.status === "open" && until && when(until)),
      field(step.error?.kind, "p.error", step.error?.message),
      field("attached", "p.text", attachments(step.attachments)),
    ),
  );
}

/** A reply that is still being written. */
export function draftRow({ agent, key, after, text, streaming, restart }, depth) {
  const latest = text.length > LONGEST_DRAFT ? `…${text.slice(-LONGEST_DRAFT)}` : text;
  return h(
    "li.draft",
    { key: streaming ? agent : `${agent} ${after}`, "data-streaming": streaming, style: depthColour(depth) },
    h("time", {}, "now"),
    h(
      "div",
      {},
      h(
        "header",
        {},
        h("span.name", {}, agentName(key)),
        h("span.kind", {}, "model"),
        restart && h("span.warning", {}, `its reply starts over: ${restart}`),
      ),
      h("p.text", {}, latest),
    ),
  );
}

/** `step` is whole, and has its request. */
export function readStep(run, step) {
  const part = (heading, text, selector) =>
    text && passage(heading, text, `${run}-${step.id}-${heading.toLowerCase()}.txt`, selector);
  const { usage, details } = step;
  const about = {
    Step: step.id,
    Began: when(step.at),
    Took: took(step),
    Status: outcome(step),
    Tokens: usage && tokensOf(usage) > 0 && `${count(usage.input_tokens)} in, ${count(usage.output_tokens)} out`,
    Cost: usage?.cost > 0 && cost(usage.cost),
    Attached: attachments(step.attachments),
  };
  const known = Object.entries(details).filter(([, value]) => value !== null && value !== "" && value.length !== 0);
  read(
    [agentName(step.key), step.kind, step.name].filter(Boolean).join(" · "),
    h("dl.summary", {}, facts(about)),
    part("Arguments", step.arguments, "pre"),
    part(TEXT_IS[step.kind] ?? "Text", step.text),
    part("Result", step.result, "pre"),
    part("Error", step.error && `${step.error.kind}: ${step.error.message}`, "p.error"),
    step.kind === "model" && request(step.request, `${run}-${step.id}`),
    part("Details", known.length > 0 && indented(Object.fromEntries(known)), "pre"),
  );
}

function request(sent, file) {
  if (!sent) return h("p.warning", {}, "The journal does not have this call's request.");
  const { system, messages, tools, ...settings } = sent;
  const message = ({ role, text, tool_calls: calls, is_error: failed, attachments: files }, n) => {
    const lines = [text, ...calls.map((call) => `${call.name}(${call.arguments})`), attachments(files)];
    const heading = `${n + 1}. ${role}${failed ? ", an error" : ""}`;
    return passage(heading, lines.filter(Boolean).join("\n"), `${file}-message-${n + 1}.txt`);
  };
  return h(
    "section.request",
    {},
    h("header", {}, h("h2", {}, "Request, as it left the middleware"), copyAndDownload(indented(sent), `${file}-request.json`)),
    system && passage("System", system, `${file}-system.txt`),
    messages.map(message),
    h(
      "details",
      {},
      h("summary", {}, `Settings, and its tools: ${tools.map((tool) => tool.name).join(", ") || "none"}`),
      h("pre", {}, indented({ ...settings, tools })),
    ),
  );
}

function labelled(label, content) {
  return h("div.field", { key: label }, label && h("span.label", {}, label), h("div", {}, content));
}

function outcome(step) {
  if (step.kind === "result") return status(step.name);
  if (step.kind === "task" || step.kind === "crash") return null;
  if (step.kind === "approval" && step.status === "done") {
    return isDenied(step) ? status("failed", "denied") : status("completed", "approved");
  }
  const needsPerson = step.kind === "approval" || step.kind === "question";
  if (step.status === "open") return status(needsPerson ? "waiting" : "running");
  if (step.status === "unknown") return needsPerson ? status("undecided") : status("outcome_unknown");
  if (step.status === "failed") return status("failed");
  return step.details.read === false && status("waiting", "unread");
}

function measures(step) {
  const { usage } = step;
  const tokens = usage && tokensOf(usage) > 0 && `${count(tokensOf(usage))} tok`;
  return [took(step), tokens, usage?.cost > 0 && cost(usage.cost)].filter(Boolean);
}

function took({ at, ended_at: end }) {
  if (!(end > at)) return null;
  return end - at < 1 ? `${Math.ceil((end - at) * 1000)} ms` : duration(end - at);
}

const indented = (value) => JSON.stringify(value, null, 2);
