"""The journal's reads, as methods.

A read is declared once, by the function that answers it, which has its signature, its docstring and its SQL. A line
of `Reads` makes that function a method of every journal, wherever the database is.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, TypeVarTuple

from runtime.journal import _erasure, _evictions, _leases, _messages, _parking, _replicas, _runs, _search
from runtime.journal import _queries as queries
from runtime.journal._batch import After, Large, PagedRead, Read, SharedRead, SingleRead
from runtime.journal._database import Database
from runtime.journal._pages import Page, Query
from runtime.journal._records import FoundRun, Search

P = ParamSpec("P")
Args = TypeVarTuple("Args")
R = TypeVar("R")
T = TypeVar("T")


def _single(
    function: Callable[Concatenate[Database, P], T],
) -> Callable[Concatenate[Reads, P], Coroutine[None, None, T]]:
    @wraps(function)
    def method(self: Reads, /, *args: P.args, **kwargs: P.kwargs) -> Coroutine[None, None, T]:
        return self._ask(SingleRead(function, args, kwargs))

    return method


def _shared(
    function: Callable[[Database, Sequence[tuple[*Args]]], list[T]],
) -> Callable[[Reads, *Args], Coroutine[None, None, T]]:
    @wraps(function)
    def method(self: Reads, *args: *Args) -> Coroutine[None, None, T]:
        return self._ask(SharedRead(function, args))

    return method


def _paged(
    function: Callable[Concatenate[Database, After, P], Query[R] | None], collect: Callable[[list[R]], T]
) -> Callable[Concatenate[Reads, P], Coroutine[None, None, T]]:
    @wraps(function)
    async def method(self: Reads, /, *args: P.args, **kwargs: P.kwargs) -> T:
        read = PagedRead(function, args, kwargs)
        return collect(await self._read_from(await self._ask(read), read))

    return method


def _first(records: list[T]) -> T | None:
    return records[0] if records else None


class Reads(ABC):
    """All that can be read from a journal.

    A read of thousands of rows or of megabytes is made in parts, and may see later commits in the later parts. One
    that meets text which is not UTF-8 raises BeamtreeError("unreadable"); but in a list of runs or waiters such a
    text is given as "", so that the others can be read.
    """

    run = _paged(queries.run, _first)
    runs = _paged(queries.runs, list)
    entries = _paged(queries.entries, list)
    values = _paged(queries.values, dict)
    value = _paged(queries.value, _first)
    blob = _paged(queries.blob, _first)
    parked = _paged(queries.parked, list)
    due = _single(_parking.due)
    count_waiters = _single(_parking.count_waiters)
    ahead_of = _single(_runs.ahead_of)
    owner = _shared(_leases.owners)
    owned = _single(_leases.owned)
    orphans = _single(_leases.orphans)
    mail = _single(_replicas.mail)
    reply = _shared(_messages.replies)
    evicted = _shared(_evictions.evicted)
    family = _single(_erasure.family)
    derived = _single(_runs.derived)
    _slice = _shared(_search.slices)
    _found = _paged(queries.found, list)

    async def search(self, search: Search, before: int, limit: int) -> tuple[list[FoundRun], int | None]:
        """What one slice finds among the runs numbered below `before`, newest first, which may be nothing.

        With it comes the `before` of the next slice, or None if no run is left.
        """
        numbers, further = await self._slice(search, before, limit)
        return await self._found(numbers) if numbers else [], further

    async def delivered(self, session: str, recipient: str, id: str) -> bool:
        """Whether the recipient has had a message with this id."""
        return await self.reply(session, recipient, id) is not None

    @abstractmethod
    async def _ask(self, read: Read) -> Any: ...

    async def _read_from(self, page: Page, read: PagedRead) -> list[Any]:
        """All of a read's records, given its first page."""
        records: list[Any] = []
        while True:
            fetched: dict[Large, object] = {}
            for missing in page.missing():
                fetched |= await self._ask(missing)
            if fetched:
                page.fill(fetched)
            records += page.records()
            if not page.more:
                return records
            if page.rows:
                read = replace(read, after=tuple(page.rows[-1][:3]), had=len(records))
            page = await self._ask(read)
