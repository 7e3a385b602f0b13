// The totals, the banner, and the lists at the side.

import { byId, h, render } from "./dom.js";
import { suppressionsIn } from "./forest.js";
import {
  HEAD, button, clip, count, duration, facts, isAgent, needsPerson, plural, status, statusOf, waitOf,
} from "./parts.js";

const MOST_LISTED = 50;

export function showOverview({ actors, restarts, parked_runs: parked, replicas = [] }, health, actions) {
  const troubled = actors.filter((actor) => actor.stuck || needsPerson(actor));
  showTotals(actors, parked, restarts, replicas, health);
  showAttention(troubled, actions);
  showSuppressions(actors, actions);
  document.title = troubled.length ? `(${count(troubled.length)}) beamtree` : "beamtree";
}

export function conditionOf({ blocked }, health) {
  if (blocked) {
    const { actor, seconds, file, line } = blocked;
    const culprit = `${actor ?? "Code outside any actor"} has blocked the event loop for ${duration(seconds)}`;
    return { condition: "blocked", message: `${culprit}, at ${file}:${line} in ${blocked.function}.` };
  }
  if (health.ready) return { condition: "live" };
  if (health.reason.startsWith(health.dropped[0])) return { condition: "degraded", message: `${health.reason}.` };
  return { condition: "paused", message: `No new runs are accepted: ${health.reason}.` };
}

function showTotals(actors, parked, restarts, replicas, health) {
  const tally = (number, noun) => ({ [number === 1 ? noun : `${noun}s`]: count(number) });
  const workers = new Set(actors.map((actor) => actor.worker).filter((name) => name && name !== HEAD)).size;
  const others = replicas.filter(({ name, head }) => name !== health.replica && (head ?? name) === name);
  const totals = {
    ...tally(actors.filter((actor) => !actor.parked).length, "actor"),
    ...tally(actors.filter(isAgent).length, "agent"),
    ...(parked ? tally(parked, "parked run") : {}),
    ...(workers ? tally(workers, "worker") : {}),
    ...(others.length ? tally(others.length, "other replica") : {}),
    ...tally(actors.filter((actor) => actor.role === "_session").length, "open session"),
    stuck: count(actors.filter((actor) => actor.stuck).length),
    ...tally(restarts, "restart"),
    uptime: duration(health.uptime),
  };
  render(byId("totals"), facts(totals));
  byId("replicas").hidden = !others.length;
  fill("replica-list", replicas, "", ({ name, head, sessions, draining }) => {
    const cluster = head && (head === name ? "head" : `worker of ${head}`);
    const about = [plural(sessions, "session"), cluster, draining && "draining"].filter(Boolean).join(" · ");
    return h("li.item", { key: name, title: name }, item(name, name === health.replica && "this one", about));
  });
}

function showAttention(troubled, actions) {
  const longestFirst = troubled.toSorted((a, b) => b.idle - a.idle);
  render(byId("attention-count"), troubled.length > 0 && count(troubled.length));
  fill("attention-list", longestFirst, "Nothing is stuck.", (actor) => {
    const onclick = () => (needsPerson(actor) ? actions.showRun(actor.run) : actions.inspect(actor.key));
    const state = status(statusOf(actor));
    const doing = actor.status === "dropped" ? actor.last_exit : (waitOf(actor) ?? actor.handler ?? actor.status);
    const about = actor.abandoned ? `run ${actor.run} · ${doing}` : `${duration(actor.idle)} · ${doing}`;
    return h("li", { key: actor.key }, h("button.item", { onclick, title: actor.key }, item(actor.key, state, about)));
  });
}

function showSuppressions(actors, actions) {
  fill("suppression-list", suppressionsIn(actors), "None in an open session.", (each) => {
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
