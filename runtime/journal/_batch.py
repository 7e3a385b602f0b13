"""The plain, picklable data that passes between a journal's client and its store, directly or through a relay."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from runtime.journal._records import Lease, Reserve, Search
from runtime.journal._writes import Write

BATCH_BYTES = 4_000_000
"""About how much a batch writes at most, and how much it reads of long texts. One larger item goes by itself."""

After = tuple[Any, ...] | None
"""Where a paged read goes on: the start of the last row that it has had."""


@dataclass(frozen=True, slots=True)
class Commit:
    lease: Lease | None
    writes: tuple[Write, ...]
    size: int


@dataclass(frozen=True, slots=True)
class OpenSession:
    session: str
    owner: str
    prefix: str


@dataclass(frozen=True, slots=True)
class Renew:
    owner: str


@dataclass(frozen=True, slots=True)
class Heartbeat:
    name: str
    facts: str


@dataclass(frozen=True, slots=True)
class Release:
    lease: Lease
    to: str | None = None
    was_empty: bool = False


@dataclass(frozen=True, slots=True)
class Expire:
    owner: str


@dataclass(frozen=True, slots=True)
class GetRun:
    id: str


@dataclass(frozen=True, slots=True)
class GetRuns:
    session: str | None
    unfinished: bool
    limit: int | None
    unparked: bool = False
    after: After = None


@dataclass(frozen=True, slots=True)
class GetSlice:
    search: Search
    before: int
    limit: int


@dataclass(frozen=True, slots=True)
class GetFound:
    numbers: tuple[int, ...]
    after: After = None


@dataclass(frozen=True, slots=True)
class GetUnfinished:
    session: str
    after: After = None


@dataclass(frozen=True, slots=True)
class GetEntries:
    run: str
    task: str | None
    since: int = 0
    after: After = None


@dataclass(frozen=True, slots=True)
class GetValues:
    session: str
    prefix: str
    after: After = None


@dataclass(frozen=True, slots=True)
class GetValue:
    session: str
    name: str


@dataclass(frozen=True, slots=True)
class GetOwner:
    session: str


@dataclass(frozen=True, slots=True)
class GetAhead:
    run: str


@dataclass(frozen=True, slots=True)
class GetOrphans:
    owner: str
    age: float = 0.0


@dataclass(frozen=True, slots=True)
class GetOwned:
    owner: str


@dataclass(frozen=True, slots=True)
class GetMail:
    replica: str


@dataclass(frozen=True, slots=True)
class GetParked:
    session: str | None
    role: str | None
    run: str | None
    key: str | None
    limit: int | None
    asking: int | None = None
    after: After = None


@dataclass(frozen=True, slots=True)
class CountWaiters:
    prefixes: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class GetDue:
    owner: str
    now: float


@dataclass(frozen=True, slots=True)
class GetBlob:
    run: str
    name: str
    session: str | None = None


@dataclass(frozen=True, slots=True)
class GetDelivered:
    session: str
    recipient: str
    id: str


@dataclass(frozen=True, slots=True)
class GetEvicted:
    id: str


@dataclass(frozen=True, slots=True)
class GetFamily:
    session: str


@dataclass(frozen=True, slots=True)
class GetDerived:
    run: str


@dataclass(frozen=True, slots=True)
class Large:
    """Stands in a row for a long text or a blob, and says where to fetch it."""

    table: str
    column: str
    key_columns: tuple[str, ...]
    key: tuple[Any, ...]
    size: int


@dataclass(frozen=True, slots=True)
class GetLarge:
    wanted: tuple[Large, ...]
    size: int


Change = Commit | OpenSession | Renew | Heartbeat | Release | Expire | Reserve
PagedRead = GetRun | GetRuns | GetFound | GetUnfinished | GetEntries | GetValues | GetValue | GetParked | GetBlob
Read = (
    PagedRead | GetLarge | GetOwner | GetOrphans | GetDue | CountWaiters | GetDelivered | GetEvicted | GetAhead
    | GetFamily | GetSlice | GetDerived | GetOwned | GetMail
)  # fmt: skip
Operation = Change | Read


@dataclass(frozen=True, slots=True)
class Batch:
    """Operations for one transaction.

    A client numbers its batches, and sends no change until its last batch is answered. So the store need only
    remember each client's latest number, to apply a batch's commits once however often it is sent.
    """

    client: str
    number: int
    operations: tuple[Operation, ...]


@dataclass(frozen=True, slots=True)
class StorageFailure:
    """Storage could not take a batch."""

    cause: str
    in_doubt: bool = False
    """Whether it may have been applied all the same."""
    readable: bool = False
    """Whether reads may still work."""


Answer = list[object] | StorageFailure
"""A result for each operation, or the BeamtreeError with which that one alone failed."""

Send = Callable[[Batch], Awaitable[Answer]]
