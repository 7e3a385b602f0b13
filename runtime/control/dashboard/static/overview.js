// The totals, the banner, and the lists at the side.

import { byId, h, render } from "./dom.js";
import {
  HEAD, button, clip, count, duration, facts, isAgent, needsPerson, plural, status, statusOf, toneOf, waitOf,
} from "./parts.js";

const MOST_LISTED = 50;

export function showOverview({ actors, blocked, parked_runs: parked }, health, actions) {
  const troubled = actors.filter((actor) => actor.stuck || needsPerson(actor));
  showTotals(actors, parked, health);
  showAttention(troubled, actions);
  showSuppressions(actors, actions);
  document.title = troubled.length ? `(${count(troubled.length)}) beamtree` : "beamtree";
  if (blocked) {
    const { actor, seconds, file, line } = blocked;
    const culprit = `${actor ?? "Code outside any actor"} has blocked the event loop for ${duration(seconds)}`;
    showCondition("blocked", `${culprit}, at ${file}:${line} in ${blocked.function}.`);
  } else if (health.ready) showCondition("live");
  else if (health.reason.startsWith(health.dropped[0])) showCondition("degraded", `${health.reason}.`);
  else showCondition("paused", `No new runs are accepted: ${health.reason}.`);
}

export function showCondition(condition, message) {
  byId("app").dataset.condition = condition;
  byId("connection").dataset.tone = toneOf(condition);
  render(byId("connection"), condition);
  byId("banner").hidden = !message;
  render(byId("banner"), message);
}

function showTotals(actors, parked, health) {
  const tally = (number, noun) => ({ [number === 1 ? noun : `${noun}s`]: count(number) });
  const workers = new Set(actors.map((actor) => actor.worker).filter((name) => name && name !== HEAD)).size;
  const totals = {
    ...tally(actors.filter((actor) => !actor.parked).length, "actor"),
    ...tally(actors.filter(isAgent).length, "agent"),
    ...(parked ? tally(parked, "parked run") : {}),
    ...(workers ? tally(workers, "worker") : {}),
    ...tally(actors.filter((actor) => actor.role === "_session").length, "open session"),
    stuck: count(actors.filter((actor) => actor.stuck).length),
    ...tally(actors.reduce((sum, actor) => sum + actor.restarts, 0), "restart"),
    uptime: duration(health.uptime),
  };
  render(byId("totals"), facts(totals));
}

function showAttention(troubled, actions) {
  const longestFirst = troubled.toSorted((a, b) => b.idle - a.idle);
  fill("attention-list", longestFirst, "Nothing is stuck.", (actor) => {
    const onclick = () => (needsPerson(actor) ? actions.showRun(actor.run) : actions.inspect(actor.key));
    const state = status(statusOf(actor));
    const doing = actor.status === "dropped" ? actor.last_exit : (waitOf(actor) ?? actor.handler ?? actor.status);
    const about = `${duration(actor.idle)} · ${doing}`;
    return h("li", { key: actor.key }, h("button.item", { onclick, title: actor.key }, item(actor.key, state, about)));
  });
}

function showSuppressions(actors, actions) {
  const standing = actors
    .filter((actor) => actor.role === "_state")
    .flatMap(({ session, suppressions }) => (suppressions ?? []).map((each) => ({ ...each, session })));
  fill("suppression-list", standing, "None in an open session.", (each) => {
    const { session, target, suppressor_id: by, turns_remaining: turns, reason } = each;
    const release = button("Release", () => actions.release(session, target));
    const about = `${plural(turns, "turn")} left · by ${by}: ${reason}`;
    const key = JSON.stringify([session, target, by]);
    return h("li.item", { key, title: about }, item(`${session}/${target}`, release, about));
  });
}

function item(title, aside, about) {
  return [h("span.name", {}, clip(title, 200)), aside, h("span.detail", {}, clip(about, 300))];
}

function fill(id, things, none, view) {
  const more = things.length - MOST_LISTED;
  render(
    byId(id),
    things.slice(0, MOST_LISTED).map(view),
    !things.length && h("li.empty", {}, none),
    more > 0 && h("li.empty", {}, `and ${count(more)} more`),
  );
}
