// From a dump's flat list of actors to the lines of the tree that is on show.

import { HEAD, isAgent } from "./parts.js";

const compare = (a, b) => (a < b ? -1 : a > b ? 1 : 0);

// The order is steady from one dump to the next, with the branches that hold agents on top.
const inOrder = (a, b) =>
  b.holdsAgents - a.holdsAgents ||
  compare(a.actor.session, b.actor.session) ||
  compare(a.actor.depth, b.actor.depth) ||
  compare(a.actor.role, b.actor.role) ||
  a.actor.index - b.actor.index ||
  compare(a.actor.worker, b.actor.worker);

const idOf = (key, worker) => `${worker ?? ""} ${key}`;

export function suppressionsIn(actors) {
  return actors
    .filter((actor) => actor.role === "_state")
    .flatMap(({ session, worker, suppressions }) => (suppressions ?? []).map((each) => ({ ...each, session, worker })));
}

/** A row for each suppressed agent that has no actor, since its task has ended and it is given no other. */
export function suppressedRows(actors) {
  const keys = new Set(actors.map((actor) => actor.key));
  return suppressionsIn(actors).flatMap(({ session, worker, target, suppressor_id: by, reason }) => {
    const [key, [role, index]] = [`${session}/${target}`, target.split("/")];
    if (index === undefined || keys.has(key)) return [];
    keys.add(key);
    const place = { key, session, worker, role, index: Number(index), parent: `${session}/_agents/0` };
    return { ...place, status: "suppressed", stuck: false, waiting_on: `by ${by}: ${reason}` };
  });
}

/** The roots. A key may stand on several workers, or on a zombie and its successor, so each node has its own `id`. */
export function grow(actors) {
  const nodes = new Map();
  for (const actor of actors.toSorted((a, b) => (a.status === "zombie") - (b.status === "zombie"))) {
    let id = idOf(actor.key, actor.worker);
    if (nodes.has(id)) id += ` ${nodes.size}`;
    nodes.set(id, { id, actor, parent: null, children: [], holdsAgents: isAgent(actor), size: 0, stuckBelow: 0 });
  }
  const roots = [];
  for (const node of nodes.values()) {
    // A parked agent has no supervisor, so it goes under the agent that waits for it.
    const parent = node.actor.parked ? node.actor.parent_key : node.actor.parent;
    const parentOn = (worker) => nodes.get(idOf(parent, worker));
    node.parent = parentOn(node.actor.worker) ?? parentOn(HEAD) ?? null; // the head supervises a cluster's workers
    (node.parent?.children ?? roots).push(node);
  }
  roots.forEach(sumUp);
  return roots.sort(inOrder);
}

function sumUp(node) {
  for (const child of node.children) {
    sumUp(child);
    node.size += child.size + 1;
    node.stuckBelow += child.stuckBelow + child.actor.stuck;
    node.holdsAgents ||= child.holdsAgents;
  }
  node.children.sort(inOrder);
}

/** The actors that match, each under its supervisors, and how many they are. */
export function linesOf(roots, matches, isFolded) {
  const lines = [];
  let found = 0;
  const visit = (node, level) => {
    const [start, foundBefore] = [lines.length, found];
    const folded = node.children.length > 0 && isFolded(node);
    lines.push({ node, level, folded });
    if (matches(node.actor)) found += 1;
    for (const child of node.children) visit(child, level + 1);
    if (found === foundBefore) lines.length = start;
    else if (folded) lines.length = start + 1;
  };
  for (const root of roots) visit(root, 0);
  return { lines, found };
}
