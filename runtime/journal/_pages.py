"""Reads rows in bounded parts, so that no run's data can hold up another's commits.

A read is answered with a page of rows. A long text is not in its row: a `Large` stands in for it, and it is fetched by
key. The store fetches those that fit the batch's allowance, and the caller asks for the rest in later batches.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

from runtime.journal._batch import BATCH_BYTES, Large, LargeRead, PagedRead
from runtime.journal._database import Database, Row

R = TypeVar("R")

_PAGE_ROWS = 2000
_BATCH_ROWS = 10_000
_INLINE_BYTES = 4096
_FETCHED_ALONE_BYTES = 64_000
_BINARY = {"blobs"}  # JSON cannot carry their payloads


class Listing(NamedTuple):
    """The shape of a table's rows: the `key` columns, then the `others`, then the `payloads`."""

    table: str
    key: tuple[str, ...]
    others: tuple[str, ...]
    payloads: tuple[str, ...]
    order: str
    """The same order as the key's, or its reverse."""


class Query(NamedTuple, Generic[R]):
    """The rows of a paged read, and the function that makes a record of each."""

    record: Callable[[Row], R]
    listing: Listing
    condition: str
    parameters: Row
    limit: int | None = None
    alone: bool = False
    """It has no narrow condition, or a limit, so it cannot share a statement with others."""
    one_row: bool = False
    """It finds one row at most, so it need not wait for a batch that has rows to spare."""


@dataclass(slots=True)
class Page:
    """Some of a query's rows. `more` says that others may follow."""

    record: Callable[[Row], object]
    rows: list[list[Any]]
    more: bool = False
    has_large: bool = False

    def missing(self) -> Iterator[LargeRead]:
        """The reads that would complete it, each of a size that suits one batch."""
        group: list[Large] = []
        size = 0
        for large in self.large():
            if group and size + large.size > BATCH_BYTES:
                yield LargeRead(tuple(group), size)
                group, size = [], 0
            group.append(large)
            size += large.size
        if group:
            yield LargeRead(tuple(group), size)

    def large(self) -> list[Large]:
        return [cell for row in self.rows for cell in row if type(cell) is Large] if self.has_large else []

    def fill(self, found: dict[Large, object]) -> None:
        for row in self.rows:
            row[:] = [found.get(cell, cell) if type(cell) is Large else cell for cell in row]

    def records(self) -> Iterator[object]:
        """Without any that was deleted before its text could be fetched."""
        rows = [row for row in self.rows if Large not in map(type, row)] if self.has_large else self.rows
        return map(self.record, rows)


class Pager:
    """One batch's allowance of rows and bytes, within which it answers paged reads."""

    def __init__(self, db: Database) -> None:
        self._db = db
        self._rows_left = _BATCH_ROWS
        self._bytes_left = BATCH_BYTES

    def read(self, reads: Sequence[PagedRead]) -> list[Page]:
        """Those whose queries differ only in their parameters share a statement."""
        pages = [Page(tuple, [])] * len(reads)  # for those that have no query
        alike: defaultdict[tuple[Listing, str], dict[int, Query[Any]]] = defaultdict(dict)
        for i, read in enumerate(reads):
            if (query := read.function(self._db, read.after, *read.args, **read.kwargs)) is None:
                continue
            if query.alone:
                pages[i] = self._read_alone(query, read.had)
            else:
                alike[query.listing, query.condition][i] = query
        for queries in alike.values():
            for i, page in zip(queries, self._read_together(list(queries.values())), strict=True):
                pages[i] = page
        if incomplete := [page for page in pages if page.has_large]:
            self._fill(incomplete)
        return pages

    def _read_together(self, queries: Sequence[Query[Any]]) -> list[Page]:
        if self._rows_left <= 0 and not queries[0].one_row:
            return [Page(each.record, [], more=True) for each in queries]
        _, listing, condition, *_ = queries[0]
        found = self._db.select(
            *_shared_statement(listing, condition, self._db.LENGTH_OF),
            [(i, *each.parameters) for i, each in enumerate(queries)],
            lenient=True,
        )
        if len(found) > _PAGE_ROWS:
            if len(queries) == 1:
                return [self._read_alone(queries[0])]
            half = len(queries) // 2
            return self._read_together(queries[:half]) + self._read_together(queries[half:])
        pages = [Page(each.record, []) for each in queries]
        for i, *row in sorted(found):
            self._add(pages[i], listing, row)
        return pages

    def _read_alone(self, query: Query[Any], had: int = 0) -> Page:
        if self._rows_left <= 0:
            return Page(query.record, [], more=True)
        listing = query.listing
        most = _PAGE_ROWS if query.limit is None else min(max(query.limit - had, 0), _PAGE_ROWS)
        names, cells = _cells(listing, self._db.LENGTH_OF)
        rows = f"SELECT {cells} FROM {listing.table} WHERE {query.condition} ORDER BY {listing.order} LIMIT ?"
        found = self._db.select_where(names, f"({rows}) AS page", *query.parameters, most)
        page = Page(query.record, [], more=len(found) == _PAGE_ROWS)
        for row in sorted(found, reverse=listing.order.endswith("DESC")):
            self._add(page, listing, row)
        return page

    def _add(self, page: Page, listing: Listing, row: list[Any]) -> None:
        """The row comes with each payload's size at its end."""
        count = len(listing.payloads)
        cells = row[:-count]
        for at, size in enumerate(row[-count:], -count):
            if size is not None and cells[at] is None:
                cells[at] = Large(
                    listing.table, listing.payloads[at], listing.key, tuple(row[: len(listing.key)]), size
                )
                page.has_large = True
        page.rows.append(cells)
        self._rows_left -= 1

    def _fill(self, pages: list[Page]) -> None:
        fitting = []
        for large in dict.fromkeys(large for page in pages for large in page.large()):
            if large.size <= self._bytes_left:
                self._bytes_left -= large.size
                fitting.append(large)
        found = _fetch(self._db, fitting)
        for page in pages:
            page.fill(found)


def read_large(db: Database, reads: Sequence[LargeRead]) -> list[dict[Large, object]]:
    found = _fetch(db, list({large for read in reads for large in read.wanted}))
    return [{large: found[large] for large in read.wanted if large in found} for read in reads]


def _fetch(db: Database, wanted: list[Large]) -> dict[Large, object]:
    found: dict[Large, object] = {}
    shared: defaultdict[tuple[str, str, str], list[Large]] = defaultdict(list)
    for large in wanted:
        condition = " AND ".join(f"{column} = ?" for column in large.key_columns)
        payload = large.column if large.table in _BINARY else f"CAST({large.column} AS TEXT)"
        if large.size < _FETCHED_ALONE_BYTES and large.table not in _BINARY:
            shared[large.table, payload, condition].append(large)
        elif rows := db.query(f"SELECT {payload} FROM {large.table} WHERE {condition}", *large.key, lenient=True):
            found[large] = rows[0][0]
    for (table, payload, condition), group in shared.items():
        keys = [(i, *large.key) for i, large in enumerate(group)]
        texts = db.select(f"given.i, {payload}", _for_each_given(table, condition), keys, lenient=True)
        found.update((group[i], text) for i, text in texts)
    return {large: payload for large, payload in found.items() if payload is not None}


@lru_cache(maxsize=64)
def _shared_statement(listing: Listing, condition: str, length_of: str) -> tuple[str, str]:
    names, cells = _cells(listing, length_of)
    source = _for_each_given(listing.table, condition)
    return f"i, {names}", f"(SELECT given.i, {cells} FROM {source} LIMIT {_PAGE_ROWS + 1}) AS page"


def _for_each_given(table: str, condition: str) -> str:
    """A source of the rows that match each of many sets of parameters. `given.i` says which set."""
    numbers = itertools.count()
    names = "".join(f", p{n}" for n in range(condition.count("?")))
    joined = re.sub(r"\?", lambda _: f"given.p{next(numbers)}", condition)
    return f"ROWS(i{names}) CROSS JOIN {table} WHERE {joined}"


@lru_cache(maxsize=64)
def _cells(listing: Listing, length_of: str) -> tuple[str, str]:
    """Their names, and the expressions that give them."""
    sizes = [length_of.format(column) for column in listing.payloads]
    short = [
        "NULL" if listing.table in _BINARY else f"CASE WHEN {size} <= {_INLINE_BYTES} THEN CAST({column} AS TEXT) END"
        for column, size in zip(listing.payloads, sizes, strict=True)
    ]
    cells = [*listing.key, *listing.others, *short, *sizes]
    return ", ".join(f"c{n}" for n in range(len(cells))), ", ".join(f"{cell} AS c{n}" for n, cell in enumerate(cells))
