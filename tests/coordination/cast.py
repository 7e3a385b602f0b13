"""A scripted model that plays each role differently."""

import asyncio
import inspect
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from dataclasses import dataclass

from runtime import Limits, Role, Runtime
from runtime.testing import ScriptedModel

LEVELS = {"chief": 40, "boss": 20, "planner": 20, "lead": 10}


@dataclass
class after:
    """A reply that waits until agents of these roles have finished. A role named twice must finish twice."""

    roles: str
    reply: object


class Cast:
    """`Cast(a="yes", b=after("a", "no"))`. A part is a reply, a function of the request, or a list of them in turn."""

    def __init__(self, **parts):
        self.parts = {role: iter(part) if isinstance(part, list) else part for role, part in parts.items()}
        self.requests = defaultdict(list)
        self.events = []
        self._changed = asyncio.Event()

    @asynccontextmanager
    async def runtime(self, settings=None, *, limits=None, **options):
        """`settings` has more for some roles."""
        settings = settings or {}
        roles = {
            role: Role(**{"prompt": f"<{role}>", "level": LEVELS.get(role, 5), **settings.get(role, {})})
            for role in [*self.parts, *settings]
        }
        limits = Limits(crashes_per_step=1, **limits or {})
        async with Runtime(model=ScriptedModel(self._play), roles=roles, limits=limits, **options) as rt:
            with rt.events(max_queue=100_000) as events:
                listener = asyncio.create_task(self._listen(events))
                try:
                    yield rt
                    await asyncio.sleep(0)
                finally:
                    listener.cancel()

    async def run(self, team, task="the task", **options):
        async with self.runtime(**options) as rt:
            return await rt.run(task, team=team)

    async def until(self, *, finished="", asked=""):
        def there():
            ended = Counter(event.data["role"] for event in self.events if event.type == "agent_finished")
            return Counter(finished.split()) <= ended and Counter(asked.split()) <= Counter(self.calls)

        while not there():
            self._changed.clear()
            await self._changed.wait()

    @property
    def calls(self):
        return {role: len(requests) for role, requests in self.requests.items() if requests}

    def shown(self, role, call=-1):
        """All the messages of one of that role's requests."""
        return "\n".join(message.text for message in self.requests[role][call].messages)

    def suppressions(self):
        changes = (event for event in self.events if event.type.startswith("suppression_"))
        return [f"{event.type.removeprefix('suppression_')} {event.data['target']}" for event in changes]

    async def _listen(self, events):
        async for event in events:
            self.events.append(event)
            self._changed.set()

    async def _play(self, request):
        role = request.system[1 : request.system.index(">")]
        self.requests[role].append(request)
        self._changed.set()
        part = self.parts[role]
        part = next(part) if hasattr(part, "__next__") else part
        if isinstance(part, after):
            await self.until(finished=part.roles)
            part = part.reply
        reply = part(request) if callable(part) else part
        return await reply if inspect.isawaitable(reply) else reply


def statuses(result):
    return {member.name: member.status for member in result.members}


async def crashing(task):
    raise RuntimeError("a bug")
