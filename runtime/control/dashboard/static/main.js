// Joins the views to the runtime and to each other.

import { goTo, readAddress } from "./address.js";
import { perform, signOut } from "./api.js";
import { Charts } from "./charts.js";
import { commands } from "./commands.js";
import { askForTask } from "./dialogs.js";
import { byId } from "./dom.js";
import { Freshness } from "./freshness.js";
import { Inspector } from "./inspector.js";
import { conditionOf, showOverview } from "./overview.js";
import { poll } from "./poll.js";
import { reruns } from "./reruns.js";
import { RunView } from "./run.js";
import { RunList } from "./runs.js";
import { signIn } from "./signin.js";
import { Tree } from "./tree.js";

const THEME = "beamtree.theme";

document.documentElement.style.colorScheme = localStorage.getItem(THEME) ?? "";
await signIn();
byId("app").hidden = false;

let dump = { actors: [], at: Date.now() / 1000 };

const actions = { ...commands(refreshAll), ...reruns(showRun), showRun, newTask, inspect };
const inspector = new Inspector(actions);
const runView = new RunView(actions);
const runList = new RunList(actions);
const freshness = new Freshness();
const charts = new Charts();
const tree = new Tree((actor) => inspector.open(actor));

const refreshDump = poll(() => freshness.during(loadDump), () => {});

async function loadDump() {
  const [latest, health] = await Promise.all([perform("dump"), perform("health")]);
  dump = latest;
  tree.show(dump.actors);
  charts.show(dump);
  runView.showActors(dump);
  runList.show(runView.id, dump.at);
  inspector.showActors(dump);
  showOverview(dump, health, actions);
  return conditionOf(dump, health);
}

function inspect(key) {
  inspector.open(dump.actors.find((actor) => actor.key === key) ?? { key });
}

function refreshAll() {
  for (const refresh of [refreshDump, runList.refresh, runView.refresh, inspector.refresh]) refresh();
}

function showRun(id) {
  goTo(id, runList.typed);
  byId("run").scrollIntoView({ block: "nearest" }); // on a phone it is below the lists
}

function followAddress() {
  const { run, ...filters } = readAddress();
  runView.open(run || undefined);
  runList.fill(filters);
  runList.show(runView.id, dump.at);
}

async function newTask() {
  const run = await askForTask();
  if (run) showRun(run.id);
  refreshAll();
}

function switchTheme() {
  const { style } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const next = (style.colorScheme || system) === "dark" ? "light" : "dark";
  style.colorScheme = next === system ? "" : next;
  localStorage.setItem(THEME, style.colorScheme);
}

function shortcut(event) {
  if (event.ctrlKey || event.metaKey || event.altKey || document.querySelector("dialog[open]")) return;
  if (event.key === "Escape") return inspector.close();
  const act = { "/": () => byId("filter").focus(), n: newTask }[event.key];
  if (!act || event.target.matches("input[type=search], select")) return;
  event.preventDefault();
  act();
}

byId("new-task").onclick = newTask;
byId("theme").onclick = switchTheme;
byId("sign-out").onclick = signOut;
addEventListener("keydown", shortcut);
addEventListener("hashchange", followAddress);
followAddress();
