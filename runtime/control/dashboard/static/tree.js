// The supervision tree. Only the rows in view are in the document, however many actors there are.

import { byId, h, oncePerFrame, render } from "./dom.js";
import { grow, linesOf, suppressedRows } from "./forest.js";
import { count, depthColour, duration, isAgent, plural, status, statusOf, toneOf, waitOf } from "./parts.js";

const ROW_HEIGHT = 26;
const SPARE_ROWS = 8;
const ONLY = { all: () => true, agents: isAgent, stuck: (actor) => actor.stuck };

export class Tree {
  #view = byId("tree");
  #roots = [];
  #lines = [];
  #total = 0;
  #folded = new Set();
  #foldedInSearch = new Set(); // a search starts with everything open
  #cursor = null;
  #onChoose;

  constructor(onChoose) {
    this.#onChoose = onChoose;
    const draw = oncePerFrame(() => this.#draw());
    this.#view.onscroll = draw;
    this.#view.onkeydown = (event) => this.#press(event);
    this.#view.onfocus = () => this.#view.matches(":focus-visible") && this.#moveTo(Math.max(0, this.#position()));
    new ResizeObserver(draw).observe(this.#view);
    byId("filter").oninput = byId("only").onchange = () => {
      this.#foldedInSearch.clear();
      this.#view.scrollTop = 0;
      this.#list();
    };
    byId("filter").onkeydown = (event) => {
      if (event.key !== "ArrowDown" && event.key !== "Enter") return;
      event.preventDefault();
      this.#view.focus();
      this.#moveTo(this.#lines.findIndex((line) => this.#matcher()(line.node.actor)));
    };
  }

  show(actors) {
    this.#roots = grow([...actors, ...suppressedRows(actors)]);
    this.#total = actors.length;
    this.#list();
  }

  get #searching() {
    return byId("filter").value.trim() !== "" || byId("only").value !== "all";
  }

  get #folds() {
    return this.#searching ? this.#foldedInSearch : this.#folded;
  }

  #matcher() {
    const words = byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean);
    const only = ONLY[byId("only").value];
    return (actor) => only(actor) && words.every((word) => searchable(actor).includes(word));
  }

  #list() {
    const folds = this.#folds;
    const { lines, found } = linesOf(this.#roots, this.#matcher(), (node) => folds.has(node.id));
    this.#lines = lines;
    render(byId("shown"), this.#searching && `${count(found)} of `, plural(this.#total, "actor"));
    this.#draw();
  }

  #draw() {
    const rows = byId("tree-rows");
    rows.style.height = `${this.#lines.length * ROW_HEIGHT}px`;
    const first = Math.max(0, Math.floor(this.#view.scrollTop / ROW_HEIGHT) - SPARE_ROWS);
    const inView = this.#lines.slice(first, first + Math.ceil(this.#view.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS);
    render(
      rows,
      inView.map((line, offset) => this.#row(line, first + offset)),
      !inView.length && h("p.empty", {}, "No actor matches."),
    );
    this.#view.setAttribute("aria-activedescendant", rows.querySelector("[aria-selected=true]")?.id ?? "");
  }

  #row({ node, level, folded }, position) {
    const { actor } = node;
    const branches = node.children.length > 0;
    const fold = (event) => {
      event.stopPropagation();
      this.#toggle(node);
    };
    return h(
      "div.row",
      {
        key: node.id,
        id: `row-${position}`,
        role: "treeitem",
        "aria-level": level + 1,
        "aria-expanded": branches ? !folded : null,
        "aria-selected": node.id === this.#cursor,
        "data-key": actor.key,
        "data-alarm": actor.stuck ? toneOf(statusOf(actor)) : null,
        title: [actor.key, actor.waiting_on].filter(Boolean).join("\n"),
        style: `top: ${position * ROW_HEIGHT}px; height: ${ROW_HEIGHT}px; --level: ${level};`,
        onclick: () => this.#choose(position),
      },
      h("span.twisty", { onclick: branches ? fold : null }),
      label(node),
      h("span.detail", {}, detail(node, folded)),
      badges(node, folded),
      statusOf(actor) !== "idle" && status(statusOf(actor)),
    );
  }

  #position() {
    return this.#lines.findIndex((line) => line.node.id === this.#cursor);
  }

  #moveTo(position) {
    const at = Math.max(0, Math.min(this.#lines.length - 1, position));
    this.#cursor = this.#lines[at]?.node.id ?? null;
    const [top, view] = [at * ROW_HEIGHT, this.#view];
    view.scrollTop = Math.min(top, Math.max(view.scrollTop, top + ROW_HEIGHT - view.clientHeight));
    this.#draw();
  }

  #choose(position) {
    this.#moveTo(position);
    this.#onChoose(this.#lines[position].node.actor);
  }

  #toggle(node) {
    if (!this.#folds.delete(node.id)) this.#folds.add(node.id);
    this.#list();
  }

  #press(event) {
    const at = this.#position();
    const line = this.#lines[at];
    const page = Math.floor(this.#view.clientHeight / ROW_HEIGHT);
    const open = line?.node.children.length > 0 && !line.folded;
    const toParent = () => this.#moveTo(this.#lines.findIndex((each) => each.node === line?.node.parent));
    const act = {
      ArrowDown: () => this.#moveTo(at + 1),
      ArrowUp: () => this.#moveTo(at - 1),
      PageDown: () => this.#moveTo(at + page),
      PageUp: () => this.#moveTo(at - page),
      Home: () => this.#moveTo(0),
      End: () => this.#moveTo(Infinity),
      ArrowRight: () => (line?.folded ? this.#toggle(line.node) : open && this.#moveTo(at + 1)),
      ArrowLeft: () => (open ? this.#toggle(line.node) : toParent()),
      Enter: () => line && this.#choose(at),
    }[event.key];
    if (!act || event.altKey) return;
    event.preventDefault();
    act();
  }
}

function searchable(actor) {
  const { key, type, waiting_on, run, worker } = actor;
  const more = [actor.function, actor.parked ? "parked" : ""];
  return [key, type, actor.status, statusOf(actor), waiting_on, run, worker, ...more].join("\n").toLowerCase();
}

function label({ actor, parent }) {
  const ours = actor.role.startsWith("_");
  if (actor.role === "_session") return h("span.name.session", {}, actor.session);
  const apart = parent ? parent.actor.session !== actor.session : actor.parked;
  const elsewhere = apart && !ours && actor.session !== "_unnamed";
  return h(
    ours ? "span.name.system" : isAgent(actor) ? "span.name.agent" : "span.name",
    { style: isAgent(actor) ? depthColour(actor.depth) : null },
    elsewhere && h("span.quiet", {}, `${actor.session}/`),
    ours && actor.index === 0 ? actor.role : `${actor.role}/${actor.index}`,
  );
}

function detail({ actor, size }, folded) {
  if (folded) return plural(size, "actor");
  if (actor.status === "dropped") return actor.last_exit;
  if (actor.abandoned) return `tool ${actor.tool} of run ${actor.run}`;
  const doing = waitOf(actor) ?? actor.handler ?? actor.strategy ?? actor.function ?? "";
  return actor.stuck ? `${duration(actor.idle)} · ${doing}` : doing;
}

function badges({ actor, stuckBelow }, folded) {
  return [
    folded && stuckBelow > 0 && h("span.badge.bad", {}, `${count(stuckBelow)} stuck`),
    actor.parked && h("span.badge", { title: "Its run only waits, and has left memory" }, "parked"),
    actor.mailbox > 0 && h("span.badge", { title: "Mailbox" }, `${count(actor.mailbox)}/${count(actor.capacity)}`),
    actor.restarts > 0 && h("span.badge.warn", { title: "Restarts" }, `↻ ${count(actor.restarts)}`),
    actor.worker && h("span.badge.worker", { title: "Worker" }, actor.worker),
  ];
}
