// A run's delegation graph: a column for each depth, and each agent beside those it gave work to.

import { byId, h, render } from "./dom.js";
import { clip, count, depthColour, duration, facts, nameOf, short, status, tokensOf } from "./parts.js";
import { costText, tokensText } from "./usage.js";

const [WIDTH, HEIGHT, COLUMN, ROW] = [160, 48, 184, 58];
const MOST_AGENTS = 500;
const LONGEST_TASK = 280;

export class Graph {
  #view = byId("graph");
  #tooltip = byId("tooltip");
  #agents = new Map();
  #pointedAt = null;
  #onChoose;

  constructor(onChoose) {
    this.#onChoose = onChoose;
    this.#view.onscroll = () => this.#explain();
  }

  /** Each of `agents` follows its parent, so cutting the list short orphans none. */
  show(agents, chosen) {
    const shown = agents.slice(0, MOST_AGENTS);
    this.#agents = new Map(shown.map((agent) => [agent.id, agent]));
    const places = arrange(shown, Math.max(1, Math.floor(this.#view.clientWidth / COLUMN)));
    const width = Math.max(0, ...places.map((place) => place.x + WIDTH));
    const height = Math.max(0, ...places.map((place) => place.y + HEIGHT));
    render(
      this.#view,
      h(
        "div.canvas",
        { style: `width: ${width}px; height: ${height}px;` },
        h("svg", { width, height, "aria-hidden": true }, places.filter((place) => place.from).map(edge)),
        places.map((place) => this.#node(place, chosen)),
      ),
      agents.length > shown.length &&
        h("p.empty", {}, `The first ${MOST_AGENTS} of ${count(agents.length)} agents; "beamtree show" lists them all.`),
    );
    this.#explain();
  }

  #node({ agent, x, y }, chosen) {
    const point = (event) => this.#point({ id: agent.id, element: event.currentTarget });
    const leave = () => this.#pointedAt?.id === agent.id && this.#point(null);
    const tokens = tokensOf(agent.usage);
    return h(
      "button.node",
      {
        key: agent.id,
        style: `left: ${x}px; top: ${y}px; width: ${WIDTH}px; height: ${HEIGHT}px; ${depthColour(agent.depth)}`,
        "aria-pressed": agent.id === chosen,
        "aria-describedby": "tooltip",
        onclick: () => this.#onChoose(agent.id === chosen ? null : agent.id),
        onpointerenter: point,
        onfocus: point,
        onpointerleave: leave,
        onblur: leave,
      },
      h("span.name", {}, nameOf(agent.key)),
      h("span.line", {}, status(agent.doing), tokens > 0 && h("span.quiet", {}, `${agent.gaps.unreported ? "≥" : ""}${short(tokens)} tok`)),
    );
  }

  #point(target) {
    this.#pointedAt = target;
    this.#explain();
  }

  #explain() {
    const tooltip = this.#tooltip;
    const agent = this.#pointedAt?.element.isConnected && this.#agents.get(this.#pointedAt.id);
    tooltip.hidden = !agent;
    if (!agent) return;
    render(tooltip, h("dl.facts", {}, facts(factsOf(agent, this.#agents.get(agent.parent)))));
    const { left, top, bottom } = this.#pointedAt.element.getBoundingClientRect();
    const fitsBelow = bottom + tooltip.offsetHeight + 16 < innerHeight;
    tooltip.style.left = `${Math.max(8, Math.min(left, innerWidth - tooltip.offsetWidth - 8))}px`;
    tooltip.style.top = `${fitsBelow ? bottom + 8 : Math.max(8, top - tooltip.offsetHeight - 8)}px`;
  }
}

/**
 * Each leaf takes the next row, and a parent stands level with the middle of its first few children.
 * Where nobody has delegated, as in most teams, the agents fill `columns` instead.
 */
function arrange(agents, columns) {
  const ids = new Set(agents.map((agent) => agent.id));
  const childrenOf = Map.groupBy(agents, (agent) => (ids.has(agent.parent) ? agent.parent : null));
  if (childrenOf.size === 1) {
    return agents.map((agent, n) => ({ agent, x: (n % columns) * COLUMN, y: Math.floor(n / columns) * ROW }));
  }
  const places = [];
  let rows = 0;
  const place = (agent, from) => {
    const here = { agent, from, x: from ? from.x + COLUMN : 0 };
    places.push(here);
    const near = (childrenOf.get(agent.id) ?? []).map((child) => place(child, here)).slice(0, 5);
    here.y = near.length ? (near[0].y + near.at(-1).y) / 2 : rows++ * ROW;
    return here;
  };
  for (const root of childrenOf.get(null) ?? []) place(root, null);
  return places;
}

function edge({ agent, from, x, y }) {
  const [startX, startY, endY] = [from.x + WIDTH, from.y + HEIGHT / 2, y + HEIGHT / 2];
  const middle = (startX + x) / 2;
  const d = `M${startX} ${startY}C${middle} ${startY} ${middle} ${endY} ${x} ${endY}`;
  return h("path", { key: agent.id, d, style: depthColour(agent.depth) });
}

function factsOf(agent, parent) {
  const { input_tokens: read, output_tokens: written } = agent.usage;
  return {
    Agent: nameOf(agent.key),
    Task: clip(agent.task, LONGEST_TASK),
    "Parent task": parent && clip(parent.task, LONGEST_TASK),
    Depth: agent.depth,
    Cost: costText(agent.usage.cost, read + written, agent.gaps),
    Tokens: tokensText(read + written, agent.gaps, `${count(read)} in, ${count(written)} out`),
    Steps: agent.steps > 0 && count(agent.steps),
    "Under way": clip(agent.open_steps.join("\n"), LONGEST_TASK),
    Took: agent.finished_at && duration(agent.finished_at - agent.started_at),
    "Waits on": agent.actor?.waiting_on,
    Worker: agent.actor?.worker,
    Error: agent.error && clip(agent.error.message, LONGEST_TASK),
  };
}
