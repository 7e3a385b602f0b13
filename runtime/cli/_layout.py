"""Trees, tables and figures as lines of text. They are plain strings, so that 100,000 actors print quickly."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from ._terminal import one_line, styled, unstyled

Json = Mapping[str, Any]
T = TypeVar("T")

_COLORS = {
    "green": "completed closed",
    "red": "failed timed_out crashed zombie dropped blocked open",
    "yellow": "waiting restarting cancelled stopping half_open interrupted outcome_unknown diverged",
    "magenta": "suppressed",
    "cyan": "running busy streaming working",
}
_COLOR_OF = {status: color for color, statuses in _COLORS.items() for status in statuses.split()}
_TODO_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


def tree(
    nodes: Sequence[T],
    name: Callable[[T], Hashable],
    parent: Callable[[T], Hashable],
    lines: Callable[[T], Sequence[str]],
) -> Iterator[str]:
    """Each node's lines under its parent's. A node whose parent is not among them is a root."""
    names = {name(node) for node in nodes}
    children: dict[Hashable, list[T]] = defaultdict(list)
    roots: list[T] = []
    for node in nodes:
        (children[parent(node)] if parent(node) in names and parent(node) != name(node) else roots).append(node)
    stack = [(root, "", "") for root in reversed(roots)]
    while stack:
        node, branch, indent = stack.pop()
        below = children.pop(name(node), [])
        first, *rest = lines(node)
        yield branch + first
        yield from (indent + ("│  " if below else "   ") + line for line in rest)
        for position, child in enumerate(reversed(below)):
            stack.append((child, indent + ("├─ " if position else "└─ "), indent + ("│  " if position else "   ")))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> Iterator[str]:
    """Aligned columns of cells that are already safe."""
    cells = [[styled(title, dim=True) for title in header], *rows]
    widths = [max(len(unstyled(cell)) for cell in column) for column in zip(*cells, strict=True)]
    for row in cells:
        padded = (cell + " " * (width - len(unstyled(cell))) for cell, width in zip(row, widths, strict=True))
        yield "  ".join(padded).rstrip()


def facts(*parts: object) -> str:
    """The parts that are not empty, side by side."""
    return "  ".join(str(part) for part in parts if part)


def status(name: str) -> str:
    return styled(name, _COLOR_OF.get(name), dim=name not in _COLOR_OF)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02}s"
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours < 48 else f"{hours // 24}d{hours % 24:02}h"


def moment(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(at))


def money(cost: float) -> str:
    """Empty for a model with no price."""
    return "" if not cost else f"${cost:,.2f}" if cost >= 1 else f"${cost:.4f}" if cost >= 1e-4 else "<$0.0001"


def tokens_in(usage: Json) -> int:
    return int(usage.get("input_tokens", 0) + usage.get("output_tokens", 0))


def spent(usage: Json) -> str:
    tokens = tokens_in(usage)
    return facts(tokens and count(tokens, "token"), money(usage.get("cost", 0)))


def failure(ended: Json, limit: int | None = None) -> str:
    """The error of a run, agent or member, to stand beside its status."""
    if not (error := ended.get("error")):
        return ""
    kind, message = error["kind"], error["message"]
    told = kind == ended["status"] or message.startswith(kind)
    return styled(one_line(message if told else f"{kind}: {message}", limit), "red")


def attached(holder: Json) -> list[str]:
    """The attachments of a run, a step or a message, in words."""
    attachments = holder.get("attachments", ())
    return [f"{each['name']} ({each['media_type']}, {each['size']:,} bytes)".lstrip() for each in attachments]


def todo_lines(todos: Iterable[Json]) -> list[str]:
    return [
        styled(f"{_TODO_MARKS[todo['status']]} {one_line(todo['content'], 100)}", dim=todo["status"] == "completed")
        for todo in todos
    ]
