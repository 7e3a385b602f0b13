// Formats and small elements that several views share.

import { h } from "./dom.js";

const TONES = {
  good: ["completed", "closed", "live"],
  busy: ["running", "working", "streaming", "calling", "tool", "journal", "busy", "starting"],
  warn: [
    "waiting", "approval", "question", "outcome_unknown", "diverged", "budget", "suppressed", "restarting", "stopping",
    "draining", "half_open", "paused", "stale", "backoff", "rate_limited", "circuit_open",
  ],
  bad: ["failed", "timed_out", "stuck", "zombie", "dropped", "blocking", "blocked", "open", "offline", "degraded"],
};
const TONE_OF = new Map(Object.entries(TONES).flatMap(([tone, statuses]) => statuses.map((each) => [each, tone])));
const DEPTH_COLOURS = 5;
const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const days = new Intl.DateTimeFormat("en-GB", { dateStyle: "medium" });

export const count = (number) => whole.format(number);
export const short = (number) => compact.format(number);
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const cost = (amount) => `$${amount.toFixed(amount > 0 && amount < 1 ? 4 : 2)}`;
export const tokensOf = (usage) => usage.input_tokens + usage.output_tokens;
export const clip = (text, most) => (text.length > most ? `${text.slice(0, most)}…` : text);
export const clock = (at) => new Date(at * 1000).toLocaleTimeString("en-GB");
export const day = (at) => days.format(at * 1000);
export const when = (at) => `${day(at)}, ${clock(at)}`;
export const toneOf = (name) => TONE_OF.get(name) ?? "idle";
export const depthColour = (depth) => `--depth: var(--depth-${depth % DEPTH_COLOURS});`;
export const isUnfinished = (work) => work.status === "running" || work.status === "waiting";
export const HEAD = "head";

export const isAgent = (actor) => actor.type === "Agent" && actor.task_id !== undefined;
/** A user's actor may describe a `run` of its own, which is none of ours. */
export const runOf = (actor) =>
  isAgent(actor) || actor.abandoned || actor.role === "_run" ? (actor.run ?? actor.coordinates) : undefined;
/** Whether a later row with the same key is the same actor. One that is restarting names no run. */
export const isSame = (actor, later) =>
  !runOf(actor) || !runOf(later) || (runOf(actor) === runOf(later) && actor.task_id === later.task_id);
export const needsPerson = (actor) => isAgent(actor) && actor.waits_for_person;

/** One word for an actor: the one that tells an operator most. */
export function statusOf(actor) {
  if (isAgent(actor) && actor.status === "waiting") return actor.needs ?? "approval";
  if (actor.status === "suppressed") return actor.status;
  return actor.stuck && toneOf(actor.status) !== "bad" ? "stuck" : actor.status;
}

/** What it waits on, with its own session left out of the keys. */
export const waitOf = (actor) => actor.waiting_on?.replaceAll(` ${actor.session}/`, " ");

/** A provider's standing error, with its time. `at` is that of the dump. */
export function faultOf({ current_error: error, current_error_age: age }, at) {
  return `Last error at ${clock(at - age)}, ${duration(age)} ago: ${error}`;
}

/** "role/index". A session's name may hold slashes too. */
export const nameOf = (key) => key.split("/").slice(-2).join("/");

export function duration(seconds) {
  const all = Math.max(0, Math.floor(seconds));
  if (seconds < 10) return `${Math.max(0, seconds).toFixed(1)}s`;
  if (all < 60) return `${all}s`;
  if (all < 3600) return `${Math.floor(all / 60)}m ${all % 60}s`;
  if (all < 86400) return `${Math.floor(all / 3600)}h ${Math.floor((all % 3600) / 60)}m`;
  return `${Math.floor(all / 86400)}d ${Math.floor((all % 86400) / 3600)}h`;
}

export const status = (name, label = name.replaceAll("_", " ")) => h("span.status", { "data-tone": toneOf(name) }, label);
export const button = (label, onclick, kind) => h(kind ? `button.${kind}` : "button", { key: label, onclick }, label);
/** With no `onclick` it is disabled. */
export const pageButton = (label, onclick) => h("button", { key: label, ...(onclick ? { onclick } : { disabled: "" }) }, label);

/** The entries of a description list. Those with no value are left out. */
export function facts(entries) {
  return Object.entries(entries)
    .filter(([, value]) => value || value === 0)
    .map(([name, value]) => h("div", { key: name }, h("dt", {}, name), h("dd", {}, value)));
}
