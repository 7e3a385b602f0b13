"""One run's report, as a tree, a Mermaid flowchart or Markdown."""

from __future__ import annotations

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from runtime.control.remedies import approval_command

from ._layout import (
    Json,
    attached,
    count,
    duration,
    facts,
    failure,
    moment,
    money,
    spent,
    status,
    table,
    todo_lines,
    tokens_in,
    tree,
)
from ._progress import plan_lines
from ._terminal import one_line, safe, styled, unstyled
from ._waiting import agent_name, queue_lines, unread_lines, waiting_lines

_DEPTH_HEADER = ("Depth", "Agents", "Time", "Tokens", "Cost")
_MOST_STEPS = 10
_MERMAID_FILLS = ("#dbeafe", "#dcfce7", "#fef9c3", "#fde2e4", "#ede9fe")
_TURN = re.compile(r"round(?P<round>\d+)\..*?(?:\.consult(?P<consultation>\d+))?")
_MARKUP = re.compile(r"[\\`*_\[\]<>|#~&!]")


def tree_lines(report: Json) -> Iterator[str]:
    yield facts(styled(f"run {report['id']}", bold=True), status(report["status"]), *_overview(report))
    yield styled(f"task: {one_line(report['task'], 200)}", dim=True)
    yield from (styled(one_line(each), dim=True) for each in _lineage(report))
    yield from (styled(one_line(f"attached: {each}"), dim=True) for each in attached(report))
    if report["agents"]:
        yield from ("", *tree(report["agents"], lambda agent: agent["id"], lambda agent: agent["parent"], _agent_lines))
        yield from ("", *table([title.upper() for title in _DEPTH_HEADER], _depth_rows(report["agents"])))
    for plan in _plans(report):
        yield from ("", f"Plan at depth {plan['depth']}:", *plan_lines(plan["steps"]))
    if report["members"]:
        rows = ([one_line(each["name"]), status(each["status"]), failure(each)] for each in report["members"])
        yield from ("", *table(("MEMBER", "STATUS", ""), rows))
    if specialists := _specialists(report):
        yield from ("", *table(("SPECIALIST", "CONFIDENCE", "FIRST RECOMMENDATION"), map(_specialist_row, specialists)))
    for call in (call for agent in report["agents"] for call in agent.get("changed_calls", ())):
        yield from ("", one_line(f"Approved with changed arguments: {call['name']}({call['arguments']})", 2000))
    yield from (line for each in queue_lines(report) for line in ("", each))
    askers = {id: agent_name(agent["key"]) for agent in report["agents"] for id in agent.get("approvals", ())}
    for call in report.get("approvals", ()):
        yield from (
            "",
            styled(f"Waits for approval of call {call['id']}: {call['name']}({call['arguments']})", "yellow"),
            *([one_line(f"  Asked by {askers[call['id']]}")] if call["id"] in askers else []),
            *unread_lines(report),
            one_line(f"  To allow it: {approval_command(report['id'], call['id'])}"),
        )
    for waiting in report.get("waiting_for", ()):
        yield from ("", *waiting_lines(report["id"], waiting))
    if report["error"]:
        yield from ("", failure(report))
    if warnings := report.get("warnings"):
        yield from ("", *(styled(one_line(f"Warning: {each}", 2000), "yellow") for each in warnings))
    if report["output"]:
        yield from ("", safe(report["output"]))
    elif report.get("partial"):
        yield from ("", styled("Only a part of an answer:", "yellow"), safe(report["partial"]))


def mermaid_lines(report: Json) -> Iterator[str]:
    nodes = {agent["id"]: f"a{number}" for number, agent in enumerate(report["agents"])}
    yield "flowchart TD"
    yield f"  run([{_label('run ' + report['id'], report['status'])}])"
    for agent in report["agents"]:
        figures = facts(agent["status"], duration(_seconds(agent)), spent(agent["usage"]))
        label = _label(agent_name(agent["key"]), one_line(agent["task"], 60), figures)
        yield f"  {nodes.get(agent['parent'], 'run')} --> {nodes[agent['id']]}[{label}]:::depth{agent['depth']}"
    for depth in sorted({agent["depth"] for agent in report["agents"]}):
        yield f"  classDef depth{depth} fill:{_MERMAID_FILLS[depth % len(_MERMAID_FILLS)]},color:#111"


def markdown_lines(report: Json) -> Iterator[str]:
    yield from (f"# Run {_text(report['id'])}", "", ", ".join(map(_text, (report["status"], *_overview(report)))))
    yield from ("", "## Task", "", *_fenced(report["task"]))
    if lineage := list(_lineage(report)):
        yield from ("", "## Lineage", "", *(f"- {_text(each)}" for each in lineage))
    if attachments := attached(report):
        yield from ("", "## Attachments", "", *(f"- {_text(each)}" for each in attachments))
    if report["error"]:
        yield from ("", "## Error", "", _text(f"{report['error']['kind']}: {report['error']['message']}"))
    for waiting in report.get("waiting_for", ()):
        yield from ("", "## Waiting", "", *_fenced(unstyled("\n".join(waiting_lines(report["id"], waiting)))))
    if warnings := report.get("warnings"):
        yield from ("", "## Warnings", "", *(f"- {_text(each)}" for each in warnings))
    if answer := report["output"] or report.get("partial"):
        # The runtime's own response is Markdown, with the specialists' words already escaped.
        is_ours = any(name.endswith("/response") and note == answer for name, note in report["notes"].items())
        body = [safe(re.sub(r"(?m)^#", "###", answer))] if is_ours else _fenced(answer)
        yield from ("", "## Answer" if report["output"] else "## Partial answer", "", *body)
    header = ("Agent", "Depth", "Status", "Time", "Tokens", "Cost", "Task")
    yield from ("", "## Agents", "", *_markdown_table(header, map(_agent_row, report["agents"])))
    yield from ("", *_markdown_table(_DEPTH_HEADER, _depth_rows(report["agents"])))
    for plan in _plans(report):
        yield from ("", f"## Plan at depth {plan['depth']}", "")
        yield from _markdown_table(("Step", "Role", "WaitNotices", "Task"), map(_step_row, plan["steps"]))
    if report["members"]:
        rows = ([each["name"], each["status"], (each["error"] or {}).get("message", "")] for each in report["members"])
        yield from ("", "## Members", "", *_markdown_table(("Member", "Status", "Error"), rows))
    for specialist in _specialists(report):
        yield from _specialist_section(specialist)
    for name, response in report["notes"].items():
        if name.endswith("/response") and response != answer:
            yield from ("", f"## Response {_text(name.removesuffix('/response'))}", "")
            yield safe(re.sub(r"(?m)^#", "###", response))


def _overview(report: Json) -> list[str]:
    took = duration((report["finished_at"] or time.time()) - report["accepted_at"])
    parts = (took, spent(report["usage"]), one_line(f"session {report['session']}"), moment(report["accepted_at"]))
    return [part for part in parts if part]


def _lineage(report: Json) -> Iterator[str]:
    if origin := report.get("origin"):
        yield f"{origin['kind']} of run {origin['run']}" + (f" at step {origin['step']}" if origin["step"] else "")
        if origin["guarded"]:
            yield f"guarded, since a related run has called them: {', '.join(origin['guarded'])}"
    for each in report.get("reruns", ()):
        yield f"forked at step {each['step']} as run {each['run']}" if each["step"] else f"retried as run {each['run']}"


def _seconds(agent: Json) -> float:
    return float((agent["finished_at"] or time.time()) - agent["started_at"])


def _agent_lines(agent: Json) -> list[str]:
    head = facts(
        styled(agent_name(agent["key"]), bold=True),
        styled(_occasion(agent), dim=True),
        status(agent["status"]),
        duration(_seconds(agent)),
        spent(agent["usage"]),
        agent.get("steps") and count(agent["steps"], "step"),
        agent["parent"] and styled(one_line(agent["task"], 80), dim=True),
        failure(agent),
        agent["last_crash"] and styled(f"last crash: {one_line(agent['last_crash'], 200)}", "yellow"),
    )
    under_way = [styled(f"in {one_line(call, 200)}", dim=True) for call in agent.get("open_steps", ())]
    if len(under_way) > _MOST_STEPS:
        under_way[_MOST_STEPS:] = [styled(f"and {len(under_way) - _MOST_STEPS:,} more", dim=True)]
    return [head, *under_way, *todo_lines(agent["todos"])]


def _occasion(agent: Json) -> str:
    """What tells a member's later turns from its first."""
    if agent["parent"] or not (turn := _TURN.fullmatch(agent["id"])):
        return ""
    return ", ".join(f"{what} {n}" for what, n in turn.groupdict().items() if n and (what, n) != ("round", "1"))


def _agent_row(agent: Json) -> list[str]:
    figures = duration(_seconds(agent)), _tokens(agent["usage"]), money(agent["usage"]["cost"])
    name = f"{agent_name(agent['key'])} {_occasion(agent)}"
    return [name, str(agent["depth"]), agent["status"], *figures, one_line(agent["task"], 80)]


def _depth_rows(agents: Sequence[Json]) -> Iterator[list[str]]:
    """The time of a depth runs from its first agent's start to its last one's end."""
    by_depth: dict[int, list[Json]] = defaultdict(list)
    for agent in agents:
        by_depth[agent["depth"]].append(agent)
    for depth, level in sorted(by_depth.items()):
        usage: Counter[str] = Counter()
        for agent in level:
            usage.update(agent["usage"])
        span = max(each["started_at"] + _seconds(each) for each in level) - min(each["started_at"] for each in level)
        yield [str(depth), f"{len(level):,}", duration(span), _tokens(usage), money(usage["cost"])]


def _tokens(usage: Json) -> str:
    """Empty until a reply has reported some, since a call that is under way or broke has used an unknown number."""
    return f"{tokens:,}" if (tokens := tokens_in(usage)) else ""


def _plans(report: Json) -> list[Json]:
    return [
        note for note in report["notes"].values() if isinstance(note, dict) and "planner" in note and "steps" in note
    ]


def _step_row(step: Json) -> list[str]:
    role = step["role"] + " (delegates)" * bool(step.get("delegates"))
    return [str(step["id"]), role, ", ".join(map(str, step.get("needs", ()))), step["task"]]


def _specialists(report: Json) -> list[Json]:
    """Each one's latest report."""
    latest: dict[str, Json] = {}
    for name, note in report["notes"].items():
        if name.endswith("/reports"):
            latest |= {each["specialist_name"]: each for each in note}
    return list(latest.values())


def _specialist_row(specialist: Json) -> list[str]:
    best = max(specialist["recommendations"], key=lambda each: each["priority"], default={"title": ""})
    return [
        one_line(specialist["specialist_name"]),
        f"{specialist['confidence_level']:.0%}",
        one_line(best["title"], 100),
    ]


def _specialist_section(specialist: Json) -> Iterator[str]:
    yield from ("", f"## Report of {_text(specialist['specialist_name'])}", "", _text(specialist["analysis"]), "")
    yield f"- Confidence: {specialist['confidence_level']:.0%}"
    for each in specialist["recommendations"]:
        yield f"- Recommends (priority {each['priority']}): {_text(each['title'])}"
    for each in specialist["synergies_with_other_domains"]:
        yield f"- Synergy with {_text(each['domain'])} ({each['strength']:g}): {_text(each['description'])}"
    for each in specialist["conflicts_with_other_domains"]:
        yield f"- Conflict with {_text(each['domain'])} ({each['severity']}): {_text(each['description'])}"


def _label(*lines: str) -> str:
    """Mermaid reads #code; as a character, whatever that character would mean to it."""
    escaped = (re.sub(r"[^\w ,./-]", lambda found: f"#{ord(found[0])};", one_line(line)) for line in lines)
    return f'"{"<br>".join(escaped)}"'


def _text(text: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _fenced(text: str) -> list[str]:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return [f"{fence}text", safe(text), fence]


def _markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    yield f"| {' | '.join(header)} |"
    yield "|---" * len(header) + "|"
    yield from (f"| {' | '.join(map(_text, row))} |" for row in rows)
