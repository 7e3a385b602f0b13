// Texts of any length. A view shows the start of one; the reader shows all of it, to copy or to download.

import { toast } from "./dialogs.js";
import { byId, h, render } from "./dom.js";
import { button, count, plural } from "./parts.js";

const AT_ONCE = 500_000; // characters; to lay out many more would freeze the page

/** The start of `text`, and if that is not all of its `length`, a button that says how much there is. */
export function excerpt(selector, text, { chars, lines, length = lengthOf(text), open }) {
  const start = startOf(text, chars).split("\n", lines).join("\n");
  const isCut = lengthOf(start) < length;
  return [h(selector, {}, start, isCut && "…"), isCut && button(`Read all ${plural(length, "character")}`, open, "link")];
}

/** Both give the text exactly, with the control characters that the page only names. */
export function copyAndDownload(text, file) {
  return [button("Copy", () => copy(text)), button("Download", () => download(text, file))];
}

export function download(content, file) {
  const href = URL.createObjectURL(new Blob([content], { type: "application/octet-stream" }));
  h("a", { href, download: file.replace(/[^\w.-]+/g, "-") }).click();
  URL.revokeObjectURL(href);
}

/** Opens the reader on `content`, which is mostly `passage`s. */
export function read(title, ...content) {
  const dialog = byId("reader");
  const body = byId("reader-body");
  render(byId("reader-title"), title);
  render(body);
  render(body, content);
  byId("reader-close").onclick = () => dialog.close();
  dialog.onclose = () => dialog.open || render(body);
  dialog.showModal();
  body.scrollTop = 0;
}

/** One whole text under its heading. `file` is the name to download it as. */
export function passage(heading, text, file, selector = "p.text") {
  const size = h("span.quiet", {}, plural(lengthOf(text), "character"));
  const header = h("header", {}, h("h3", {}, heading), size, copyAndDownload(text, file));
  return h("section.passage", {}, header, inParts(selector, text));
}

function inParts(selector, text) {
  const part = startOf(text, AT_ONCE);
  const rest = text.slice(part.length);
  const more = ({ target }) => target.replaceWith(...inParts(selector, rest));
  const label = `Show more (${count(lengthOf(rest))} characters are left)`;
  return rest ? [h(selector, {}, part), button(label, more, "link")] : [h(selector, {}, part)];
}

async function copy(text) {
  try {
    await navigator.clipboard.writeText(text);
    toast(`Copied ${plural(lengthOf(text), "character")}`, "good");
  } catch {
    toast("The browser lets a page copy only over HTTPS or on localhost, and with permission. Use Download.", "bad");
  }
}

// JavaScript counts a character beyond U+FFFF as two, and could cut one in half.
const startOf = (text, most) => (text.length > most ? text.slice(0, most).replace(/[\ud800-\udbff]$/, "") : text);
const lengthOf = (text) => text.length - (text.match(/[\udc00-\udfff]/g)?.length ?? 0);
