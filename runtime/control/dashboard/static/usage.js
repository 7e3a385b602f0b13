// Totals of tokens and cost, in words that say when a part of them is unknown.

import { cost, count, isUnfinished, plural, tokensOf } from "./parts.js";

const CUT_SHORT = new Set(["cancelled", "timed_out"]);

/** What the usage of a run or an agent leaves out, going by its steps. */
export function gapsIn(work, steps) {
  const own = steps.filter((step) => !step.details.kept_from);
  const calls = own.filter((step) => step.kind === "model" && !step.details.answered_by);
  const reported = calls.filter(({ usage }) => usage && tokensOf(usage) > 0);
  return {
    goesOn: isUnfinished(work),
    unreported: reported.length < calls.length || own.some(mayHaveLostCall),
    unpriced: reported.filter(({ usage }) => !usage.cost).length,
  };
}

/** A call that is cut off reports nothing, and leaves no step of its own. */
const mayHaveLostCall = ({ kind, name }) => kind === "crash" || (kind === "result" && CUT_SHORT.has(name));

export function tokensText(tokens, gaps, text = count(tokens)) {
  return tokens ? qualified(text, gaps) : "none reported";
}

export function costText(amount, tokens, gaps) {
  if (!amount) return tokens > 0 && "no price set";
  return qualified(cost(amount), gaps) + (gaps.unpriced ? `, and ${plural(gaps.unpriced, "call")} with no price` : "");
}

function qualified(total, { unreported, goesOn }) {
  if (unreported) return `at least ${total}`;
  return goesOn ? `${total} so far` : total;
}
