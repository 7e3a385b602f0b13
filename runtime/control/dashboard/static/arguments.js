// A call's arguments for a person to read. They go token by token, since parsing would round a long number and hide a
// repeated name. Nothing is cut: the operator must see all that they approve.

import { h } from "./dom.js";

const TOKEN = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s"{}[\],:]+/g;
const [OPENS, CLOSES] = [new Set("{["), new Set("}]")];
const [LONGEST_LINE, DEEPEST_INDENT] = [60, 12];

export function argumentList(json) {
  if (!isObject(json)) return h("pre", {}, json);
  const members = membersOf(json.match(TOKEN));
  const member = ([name, , ...value]) => h("div", {}, h("dt", {}, JSON.parse(name)), valueOf(value));
  return members.length ? h("dl.facts.arguments", {}, members.map(member)) : h("p.quiet", {}, "No arguments");
}

function isObject(json) {
  try {
    JSON.parse(json);
    return json.trimStart().startsWith("{");
  } catch {
    return false;
  }
}

/** The tokens of each `"name": value`. */
function membersOf(tokens) {
  const members = [[]];
  let depth = 0;
  for (const token of tokens.slice(1, -1)) {
    depth += OPENS.has(token) - CLOSES.has(token);
    if (token === "," && depth === 0) members.push([]);
    else members.at(-1).push(token);
  }
  return members.filter((member) => member.length);
}

/** Text loses its quotes and escapes, unless it could then pass for something else. */
function valueOf(tokens) {
  const text = tokens[0].startsWith('"') ? JSON.parse(tokens[0]) : "";
  if (text && text === text.trim() && !/^(["{[]|(-?[\d.e+-]+|true|false|null)$)/.test(text)) return h("dd.text", {}, text);
  const line = tokens.map((token) => (token === "," || token === ":" ? `${token} ` : token)).join("");
  return h("dd", {}, h("pre", {}, line.length <= LONGEST_LINE ? line : indented(tokens)));
}

function indented(tokens) {
  let depth = 0;
  const spaced = (token, n) => {
    const before = tokens[n - 1];
    depth += OPENS.has(before) - CLOSES.has(token);
    const breaks = before === "," || OPENS.has(before) !== CLOSES.has(token);
    return `${breaks ? `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}` : before === ":" ? " " : ""}${token}`;
  };
  return tokens.map(spaced).join("");
}
