// What a run needs from a person, as cards.

import { h } from "./dom.js";
import { button } from "./parts.js";
import { waitingCard } from "./waiting.js";

export function cards(report, actions) {
  return h(
    "div.approvals",
    { key: "cards" },
    report.approvals.map((call) => approval(report.id, call, report.unread, actions)),
    report.waiting_for.map((waiting) => waitingCard(report.id, waiting, actions)),
  );
}

/** The arguments are never cut: the operator must see all that they approve. */
function approval(id, call, unread, actions) {
  // The second click of a double one would land on the next call, which has moved up.
  const approve = (click) => click.detail < 2 && actions.approve(id, call);
  return h(
    "div.approval",
    { key: `${id} ${call.id} ${call.name} ${call.arguments}` },
    h(
      "div",
      {},
      h("strong", {}, call.name),
      " needs approval",
      h("pre", { tabindex: 0 }, call.arguments),
      unread.length > 0 && h("p.warning", { role: "alert" }, "Unread by the run, and may withdraw this:"),
      unread.map(({ text }) => h("blockquote.unread", {}, text)),
    ),
    button("Deny", () => actions.deny(id, call)),
    button("Change…", () => actions.approveChanged(id, call)),
    button("Approve", approve, "primary"),
  );
}
