// A click decides only the card that the operator aimed at, and never one that has slid under the pointer since.

import { toast } from "./dialogs.js";

const CARD = "[data-card]";
const TOUCH_MS = 700; // a finger gives no warning, so a card must have stood still for this long
const SCROLL_MS = 500; // for which a turn of the wheel goes on scrolling

let pointer = null; // where it was last seen, and the card that was there
let slidIn = null;
let touches = false;
let turnedAt = 0;
const standing = new WeakMap(); // by card: its place, and since when

const cardAt = ({ x, y }) => document.elementFromPoint(x, y)?.closest(CARD) ?? null;

/** Whether a hand may be about to land on this list, so that its cards must keep their places. */
export const isAimedAt = (list) => touches || list.matches(":hover");

/** Wraps the handler of a button that acts at once. */
export function ifAimed(act) {
  return (click) => {
    if (click.detail > 1) return; // the rest of a double click
    const card = click.currentTarget.closest(CARD);
    const hasMoved = touches ? Date.now() - standing.get(card)?.since < TOUCH_MS : card === slidIn;
    if (click.detail === 0 || !hasMoved) return act(); // the keyboard's focus goes with its card
    slidIn = null;
    toast("Nothing was sent: this card has just moved here. Read it, and click again.", "warn");
  };
}

/** Call it whenever the cards may have moved. */
export function notePlaces() {
  for (const card of document.querySelectorAll(CARD)) {
    const [top, before] = [card.offsetTop, standing.get(card)];
    if (top !== before?.top) standing.set(card, { top, since: before ? Date.now() : 0 });
  }
}

function follow({ clientX: x, clientY: y, pointerType }) {
  touches = pointerType === "touch";
  const there = pointer?.card && cardAt(pointer);
  if (there && there !== pointer.card) slidIn = there;
  pointer = { x, y, card: cardAt({ x, y }) };
  if (pointer.card !== slidIn) slidIn = null;
}

/** What the operator scrolls to is no surprise, but the page scrolls by itself too. */
function followScroll() {
  if (pointer && Date.now() - turnedAt < SCROLL_MS) pointer.card = cardAt(pointer);
}

addEventListener("pointermove", follow, true);
addEventListener("pointerdown", follow, true);
addEventListener("wheel", () => (turnedAt = Date.now()), { passive: true });
addEventListener("scroll", followScroll, true);
