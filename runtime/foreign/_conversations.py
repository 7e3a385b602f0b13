"""What is journalled of a program's calls."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from runtime.agents import AgentContext
from runtime.calls import ModelCall
from runtime.foreign._protocols import Json
from runtime.model import Reply


@dataclass
class Turn:
    context: AgentContext
    body: Json
    recorded: Json | None = None

    async def commit(self, whole: Json | None, reply: Reply, call: ModelCall) -> None:
        if not call.is_recorded:
            await self.context.record_request(call.request, reply)


class Conversations:
    def __init__(self, context: AgentContext, scope: str = "") -> None:
        self._context = context

    @asynccontextmanager
    async def turn(self, protocol: str, body: Json) -> AsyncIterator[Turn]:
        yield Turn(self._context, body)
