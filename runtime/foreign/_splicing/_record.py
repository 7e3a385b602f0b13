"""An agent's exchanges with their JSON, as a tree for each conversation."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from runtime.agents import Exchange, Exchanges
from runtime.foreign._splicing._conventions import is_hand_off, is_output
from runtime.foreign._splicing._formats import FORMATS, ItemCall, Json
from runtime.foreign._splicing._requests import FramedRequest, ItemCache, WireItem


@dataclass(slots=True, eq=False)
class ExchangeNode:
    """One request and its reply, in the tree of their conversation.

    Attributes:
        request: As the model saw it.
        said: The reply as items.
        is_taken: This run of the program has come to it.
        is_skipped: It did so without hearing the reply.
        timeless: What it is matched by, without the time of day, once that has been worked out.
    """

    number: int
    exchanges: Exchanges
    parent: ExchangeNode | None
    request: FramedRequest
    reply: Json | None = None
    said: tuple[WireItem, ...] = ()
    children: list[ExchangeNode] = field(default_factory=list)
    is_taken: bool = False
    is_skipped: bool = False
    timeless: str | None = None

    def __post_init__(self) -> None:
        if self.parent:
            self.parent.children.append(self)

    @property
    def exchange(self) -> Exchange:
        return self.exchanges[self.number]

    def answer(self, reply: Json, items: ItemCache) -> None:
        protocol = self.request.protocol
        self.reply, self.said = reply, items.read(protocol, FORMATS[protocol].items_of(reply, self.request.frame))

    @property
    def calls(self) -> list[ItemCall]:
        return [call for item in self.said for call in item.calls]

    @property
    def tool_calls(self) -> list[ItemCall]:
        """Those that run a tool."""
        return [x for x in self.calls if not (is_output(x, self.request) or is_hand_off(x, self.request))]

    @property
    def round(self) -> tuple[WireItem, ...]:
        """Its parent's reply and what followed that."""
        return self.request.items[self.exchange.asked.echo :]

    @property
    def is_side_request(self) -> bool:
        """Whether it asks about a conversation with no tools to call, as for a summary, in the midst of tool calls."""
        asks = any(each.text for each in self.round if each.side == "user")
        return bool(self.parent and self.parent.tool_calls and asks and not self.request.tools)

    def results(self) -> dict[str, Json]:
        """Those of its calls, as far as any request has told."""
        return {x.id: x.raw for child in self.children for item in child.round for x in item.results}

    def tree(self) -> Iterator[ExchangeNode]:
        pending = [self]
        while pending:
            yield (node := pending.pop())
            pending += reversed(node.children)

    def root(self) -> ExchangeNode:
        node = self
        while node.parent:
            node = node.parent
        return node

    def last(self) -> ExchangeNode:
        return max(self.tree(), key=lambda each: each.number)


def blobs_of(exchanges: Sequence[Exchange]) -> set[str]:
    """The hashes of their blobs."""
    items = {part for each in exchanges for part in each.asked.items if isinstance(part, str)}
    return items | {each.asked.frame for each in exchanges} | {x.answered.body for x in exchanges if x.answered}


def read_record(exchanges: Exchanges, blobs: Mapping[str, bytes], items: ItemCache) -> dict[int, ExchangeNode]:
    nodes, values = dict[int, ExchangeNode](), {digest: json.loads(data) for digest, data in blobs.items()}
    for number, exchange in enumerate(exchanges):
        asked, sent = exchange.asked, list[WireItem]()
        parent = None if asked.parent is None else nodes[asked.parent]
        for part in asked.items:
            if isinstance(part, str):
                sent += items.read(asked.protocol, [values[part]])
            elif parent:
                sent += parent.request.items[slice(*part)]
        nodes[number] = ExchangeNode(
            number, exchanges, parent, FramedRequest(asked.protocol, values[asked.frame], tuple(sent))
        )
        if exchange.answered:
            nodes[number].answer(values[exchange.answered.body], items)
    return nodes
