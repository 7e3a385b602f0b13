"""The plain, picklable data that passes between a journal's client and its store, directly or through a relay."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from runtime.journal._records import Lease, Reserve
from runtime.journal._writes import Write

BATCH_BYTES = 4_000_000
"""About how much a batch writes at most, and how much it reads of long texts. One larger item goes by itself."""

After = tuple[Any, ...] | None
"""Where a paged read goes on: the start of the last row that it has had."""


@dataclass(frozen=True, slots=True)
class Commit:
    """Writes to apply all or none, under a lease if there is one. `size` is about how many bytes they take."""

    lease: Lease | None
    writes: tuple[Write, ...]
    size: int


@dataclass(frozen=True, slots=True)
class OpenSession:
    """Take a session's lease, and read its unfinished runs and its values under `prefix`."""

    session: str
    owner: str
    prefix: str


@dataclass(frozen=True, slots=True)
class Renew:
    """Extend all of an owner's leases."""

    owner: str


@dataclass(frozen=True, slots=True)
class Heartbeat:
    """Keep a replica listed as alive, with its `facts` as JSON."""

    name: str
    facts: str


@dataclass(frozen=True, slots=True)
class Release:
    """Give up a lease, or pass it `to` a replica."""

    lease: Lease
    to: str | None = None
    was_empty: bool = False


@dataclass(frozen=True, slots=True)
class Expire:
    """End all of an owner's leases now."""

    owner: str


@dataclass(frozen=True, slots=True)
class SingleRead:
    """A read that `function(db, *args, **kwargs)` answers. Functions are pickled by name."""

    function: Callable[..., object]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]


@dataclass(frozen=True, slots=True)
class SharedRead:
    """A read that `function(db, [args, ...])` answers, together with the batch's others of that function."""

    function: Callable[..., Sequence[object]]
    args: tuple[object, ...]


@dataclass(frozen=True, slots=True)
class PagedRead:
    """A read of one page of the query that `function(db, after, *args, **kwargs)` gives. It has `had` some rows."""

    function: Callable[..., Any]
    args: tuple[object, ...]
    kwargs: Mapping[str, object]
    after: After = None
    had: int = 0


@dataclass(frozen=True, slots=True)
class Large:
    """A placeholder in a row for a long text or a blob, which says where to fetch it."""

    table: str
    column: str
    key_columns: tuple[str, ...]
    key: tuple[Any, ...]
    size: int


@dataclass(frozen=True, slots=True)
class LargeRead:
    """A read of the long texts that a page lacks."""

    wanted: tuple[Large, ...]
    size: int


Change = Commit | OpenSession | Renew | Heartbeat | Release | Expire | Reserve
Read = SingleRead | SharedRead | PagedRead | LargeRead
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
