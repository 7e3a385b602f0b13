"""One step of a run, and the list of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime.model import Attachment, Failure, Request, Usage

Kind = Literal[
    "task", "model", "tool", "approval", "question", "step", "message", "correction", "compaction", "omission",
    "summary", "crash", "resume", "warning", "cancel", "note", "result",
]  # fmt: skip
Status = Literal["open", "done", "failed", "unknown"]


@dataclass(slots=True, kw_only=True)
class Step:
    """Something that an agent did or was told. The manual says what the fields hold for each `kind`.

    Attributes:
        id: The agent's id, ":", and the place in that agent's stream of the step's first entry.
        seq: Its place in the run, which is the `seq` of its event if it has one.
        status: It is "unknown" if the step was still open when its agent ended.
        parent: The id of the step that led to it.
        usage: What this step itself cost, without the steps below it.
    """

    id: str
    agent: str
    key: str | None
    seq: int
    kind: Kind
    status: Status = "done"
    at: float
    ended_at: float | None
    name: str | None = None
    text: str = ""
    call_id: str | None = None
    arguments: str | None = None
    result: str | None = None
    error: Failure | None = None
    usage: Usage | None = None
    parent: str | None = None
    attachments: tuple[Attachment, ...] = ()
    details: dict[str, Any] = field(default_factory=dict)
    _find_request: Callable[[], Request | None] | None = field(default=None, repr=False, compare=False)

    @property
    def seconds(self) -> float | None:
        return None if self.ended_at is None else max(self.ended_at - self.at, 0.0)

    @property
    def request(self) -> Request | None:
        """A model call's, as it left the middleware. Its attachments are references.

        It is put together at each use, since all the requests of a long run would not fit in memory together.
        """
        return self._find_request() if self._find_request else None


class Steps(list[Step]):
    """A run's steps in order. `lacks` says what the journal does not have of them."""

    def __init__(self, steps: Iterable[Step], lacks: Iterable[str], usage: Usage) -> None:
        super().__init__(steps)
        self.lacks = tuple(lacks)
        self.usage = usage
