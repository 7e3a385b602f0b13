// The list of runs: a search, its filters, and pages.

import { keepFilters } from "./address.js";
import { perform } from "./api.js";
import { byId, h, render } from "./dom.js";
import { clip, cost, duration, pageButton, status, when } from "./parts.js";
import { poll } from "./poll.js";

const PAGE = 50;
const TYPING_MS = 250;
const LONGEST_LINE = 200;

export class RunList {
  #form = byId("run-filters");
  #filters = {};
  #cursors = []; // one for each page before the one on show
  #page = null;
  #trouble = null;
  #chosen;
  #now = 0;
  #typing;
  #actions;

  constructor(actions) {
    this.#actions = actions;
    this.refresh = poll(() => this.#load(), () => {}); // the banner tells of a lost connection
    this.#form.oninput = this.#form.onreset = () => {
      clearTimeout(this.#typing);
      this.#typing = setTimeout(() => {
        keepFilters(this.typed);
        this.#search();
      }, TYPING_MS);
    };
    this.#form.onsubmit = (event) => event.preventDefault();
  }

  show(chosen, now) {
    [this.#chosen, this.#now] = [chosen, now];
    this.#draw();
  }

  /** The filters as their fields hold them. */
  get typed() {
    return Object.fromEntries(new FormData(this.#form));
  }

  fill(typed) {
    for (const field of fieldsOf(this.#form)) field.value = typed[field.name] ?? "";
    this.#search();
  }

  #search() {
    const filters = filtersOf(this.#form);
    if (JSON.stringify(filters) !== JSON.stringify(this.#filters)) this.#turnTo([], filters);
  }

  get #isFiltered() {
    return Object.keys(this.#filters).length > 0;
  }

  #turnTo(cursors, filters = this.#filters) {
    [this.#cursors, this.#filters, this.#page, this.#trouble] = [cursors, filters, null, null];
    this.#draw();
    this.refresh();
  }

  async #load() {
    const cursors = this.#cursors;
    let [page, trouble] = [null, null];
    try {
      page = await perform("runs", { ...this.#filters, cursor: cursors.at(-1), limit: PAGE, prompts: true });
    } catch (error) {
      if (error.kind !== "bad_request") throw error;
      trouble = error.message;
    }
    if (cursors !== this.#cursors) return; // it answers a search that has since been changed
    [this.#page, this.#trouble] = [page, trouble];
    this.#draw();
  }

  #draw() {
    const { runs, next } = this.#page ?? {};
    const cursors = this.#cursors;
    const folded = Object.keys(this.#filters).filter((name) => name !== "text" && name !== "status").length;
    render(this.#form.querySelector("summary"), folded ? `Filters (${folded})` : "Filters");
    byId("clear-filters").hidden = !this.#isFiltered;
    render(
      byId("run-list"),
      runs?.map((run) => this.#item(run)),
      runs?.length === 0 && h("li.empty", {}, this.#isFiltered ? "No run matches." : "No runs."),
      !runs && (this.#trouble ? h("li.empty.error", { role: "alert" }, this.#trouble) : h("li.empty", {}, "Loading…")),
    );
    const turn = (label, to) => pageButton(label, to && (() => this.#turnTo(to)));
    render(
      byId("run-pages"),
      (next || cursors.length > 0) && [
        turn("Newer", cursors.length > 0 && cursors.slice(0, -1)),
        h("span.quiet", {}, `Page ${cursors.length + 1}`),
        turn("Older", next && [...cursors, next]),
      ],
    );
  }

  #item(run) {
    const took = duration((run.finished_at ?? this.#now) - run.accepted_at);
    const whose = [run.origin?.kind, run.role ?? `team ${run.team}`, run.account, run.session];
    const line = (selector, parts) => h(selector, {}, clip(parts.filter(Boolean).join(" · "), LONGEST_LINE));
    return h(
      "li",
      { key: run.id },
      h(
        "button.item",
        { "aria-current": run.id === this.#chosen, title: run.id, onclick: () => this.#actions.showRun(run.id) },
        line("span.name", [run.task]),
        status(run.status),
        line("span.detail", [when(run.accepted_at), took, run.usage?.cost && cost(run.usage.cost)]),
        line("span.detail", whose),
        run.error && run.status !== "cancelled" && line("span.detail.failure", [run.error.kind, run.error.message]),
      ),
    );
  }
}

const fieldsOf = (form) => [...form.elements].filter((field) => field.name);

/** A time goes as Unix seconds, since the browser's time zone need not be the runtime's. */
function filtersOf(form) {
  const given = fieldsOf(form).filter((field) => field.value.trim());
  const valueOf = ({ type, value }) => (type === "datetime-local" ? new Date(value) / 1000 : value.trim());
  return Object.fromEntries(given.map((field) => [field.name, valueOf(field)]));
}
