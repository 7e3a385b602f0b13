"""A TCP chat server with rooms, which beamtree.toml beside this file starts.

    app/rooms/0          one Room for each room in use, as rooms/NAME/0
    app/connections/0    one Connection for each client, with no key
    app/listener/0

A client sends lines: `/nick NAME`, `/join ROOM`, or something to say. A room's members are a registry group, so they
stay in it when the room restarts; and connections are not the listener's children, so they outlast that too.
"""

import asyncio
import re
from collections import deque
from contextlib import suppress

from actors import Actor, ActorError, Refusal
from registry import Key, Registry
from supervisors import Backoff, ChildError, ChildSpec, DynamicSupervisor, RestartBudget, start_child

ROOMS, CONNECTIONS = Key("app", "rooms"), Key("app", "connections")
NAME = re.compile(r"[A-Za-z0-9][\w-]{0,31}", re.ASCII)
WRITE_TIMEOUT = 60  # Seconds that a client may go without reading.


def pool(most: int) -> ChildSpec[DynamicSupervisor]:
    return DynamicSupervisor.spec(max_children=most)


class Room(Actor):
    def __init__(self, name: str) -> None:
        self.group = f"room {name}"
        self.history: deque[str] = deque(maxlen=10)

    async def init(self) -> None:
        self.send_when_idle(60, Room.close_if_empty)

    async def recent(self) -> list[str]:
        return list(self.history)

    async def say(self, line: str) -> None:
        """A broadcast never waits, so a client that does not read holds up nobody else."""
        self.history.append(line)
        Registry.current().broadcast(Connection, Connection.write, line, group=self.group)

    async def close_if_empty(self) -> None:
        if not Registry.current().members(self.group):
            self.stop()


class Connection(Actor):
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.reader, self.writer = reader, writer
        self.nick, self.room = "guest", "lobby"

    def describe(self) -> dict[str, object]:
        return {"nick": self.nick, "room": self.room}

    async def init(self) -> None:
        self.exit_stack.callback(self.writer.transport.abort)
        self.start_task(self.read())

    async def write(self, line: str) -> None:
        self.writer.write(f"{line}\n".encode())
        try:
            async with asyncio.timeout(WRITE_TIMEOUT):
                await self.writer.drain()
        except (ConnectionError, TimeoutError):
            self.stop()

    async def read(self) -> None:
        await self.obey(f"/join {self.room}")
        with suppress(ConnectionError, ValueError):  # The latter is for a line that is too long.
            while data := await self.reader.readline():
                await self.obey("".join(filter(str.isprintable, data.decode(errors="replace"))))
        self.stop()

    async def obey(self, line: str) -> None:
        try:
            match line.split():
                case ["/nick", name] if NAME.fullmatch(name):
                    self.nick = name
                    await self.tell(f"* you are {name}")
                case ["/join", name] if NAME.fullmatch(name):
                    await self.join(name)
                case [command, *_] if command.startswith("/"):
                    await self.tell("* the commands are /nick NAME and /join ROOM")
                case [_, *_]:
                    room = Registry.current().via(Key("rooms", self.room), Room)
                    await room.call(Room.say, f"{self.nick}: {line}")
        except (ActorError, ChildError):
            await self.tell("* that room is not available; try /join again")

    async def join(self, name: str) -> None:
        registry, key = Registry.current(), Key("rooms", name)
        spec = ChildSpec(Room, key, (name,), restart="transient", backoff=Backoff(), budget=RestartBudget(10, 5))
        try:
            await start_child(registry.via(ROOMS, DynamicSupervisor), spec)
        except ChildError as error:
            if error.kind != "already_started":
                raise
        recent = await registry.via(key, Room).call(Room.recent)
        registry.leave(f"room {self.room}", self.ref)
        registry.join(f"room {name}", self.ref)
        self.room = name
        await self.tell("\n".join([*recent, f"* you are in {name}"]))

    async def tell(self, text: str) -> None:
        await self.ref.cast(Connection.write, text, timeout=None)


class Listener(Actor):
    def __init__(self, host: str, port: int) -> None:
        self.host, self.port = host, port

    def describe(self) -> dict[str, object]:
        return {"port": self.port}

    async def init(self) -> None:
        self.connections = Registry.current().via(CONNECTIONS, DynamicSupervisor)
        server = await asyncio.start_server(self.accept, self.host, self.port)
        self.exit_stack.callback(server.close)
        self.port = server.sockets[0].getsockname()[1]

    async def accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        spec = ChildSpec(Connection, args=(reader, writer), restart="temporary", capacity=100)
        try:
            await start_child(self.connections, spec)
        except (ActorError, Refusal):
            writer.close()
