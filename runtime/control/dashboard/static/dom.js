// Views describe their elements with `h`, and `render` changes only what differs, so focus, hover and selected text
// outlast a refresh. A string always becomes a text node or an attribute's value, and never markup.

const SVG_TAGS = new Set(["svg", "path"]);
const HANDLERS = ["onclick", "onpointerenter", "onpointerleave", "onfocus", "onblur"];
// Escape codes and the marks that reorder text.
const UNPRINTABLE = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;

export const byId = (id) => document.getElementById(id);

export function printable(text) {
  return String(text).replaceAll("\r\n", "\n").replace(UNPRINTABLE, (character) => {
    const code = character.charCodeAt(0).toString(16).padStart(2, "0");
    return code.length > 2 ? `\\u${code}` : `\\x${code}`;
  });
}

/** `h("li.item", {key: 7}, "text")`. An element with a `key` is found again by it. Empty children are left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (value === undefined || value === null) continue;
    if (name === "key" || HANDLERS.includes(name)) element[name] = value;
    else setAttribute(element, name, printable(value));
  }
  element.append(...nodes(children));
  return element;
}

export function render(parent, ...children) {
  const fresh = nodes(children);
  const old = new Map(identified([...parent.childNodes]));
  const wanted = identified(fresh).map(([identity, node]) => {
    const match = old.get(identity);
    old.delete(identity);
    return match ? update(match, node) : node;
  });
  for (const node of old.values()) node.remove();
  let next = parent.firstChild;
  for (const node of wanted) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Wraps `draw` so that many requests in one frame draw once. */
export function oncePerFrame(draw) {
  let due = false;
  return () => {
    if (due) return;
    due = true;
    requestAnimationFrame(() => {
      due = false;
      draw();
    });
  };
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((child) => child || child === 0)
    .map((child) => (child instanceof Node ? child : new Text(printable(child))));
}

function identified(siblings) {
  let unkeyed = 0;
  return siblings.map((node) => [`${node.nodeName} ${node.key === undefined ? unkeyed++ : `:${node.key}`}`, node]);
}

function update(node, fresh) {
  if (node instanceof Text) {
    if (!fresh.data.startsWith(node.data)) node.data = fresh.data;
    else if (fresh.length > node.length) node.appendData(fresh.data.slice(node.length));
    return node;
  }
  for (const name of node.getAttributeNames()) if (!fresh.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (node.getAttribute(name) !== value) setAttribute(node, name, value);
  for (const name of HANDLERS) node[name] = fresh[name];
  render(node, [...fresh.childNodes]);
  return node;
}

function setAttribute(element, name, value) {
  if (name === "style") element.style.cssText = value; // the content security policy refuses the attribute
  else element.setAttribute(name, value);
}
