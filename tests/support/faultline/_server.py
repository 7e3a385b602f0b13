"""The HTTP server: limits, faults and counters."""

from __future__ import annotations

import asyncio
import json
import math
import random
import socket
import struct
import time
from collections import Counter, deque
from dataclasses import asdict, dataclass, field, replace

from ._apis import ROUTES, Api, plan
from ._config import FAULTS, Config
from ._conversation import Invalid, Json, Reply, dumps

MAX_BODY = 32 << 20


@dataclass
class Stats:
    requests: int = 0
    completed: int = 0
    invalid: int = 0
    early_requests: int = 0
    peak_concurrency: int = 0
    connections: int = 0
    by_status: dict[str, int] = field(default_factory=dict)
    faults: dict[str, int] = field(default_factory=dict)


def json_response(status: int, data: Json, headers: str = "") -> bytes:
    body = dumps(data)
    head = f"HTTP/1.1 {status} {'OK' if status == 200 else 'Error'}\r\ncontent-type: application/json\r\n"
    return f"{head}content-length: {len(body)}\r\n{headers}\r\n{body}".encode()


class Server:
    def __init__(self, config: Config) -> None:
        self.config, self.in_flight, self.open_streams = config, 0, 0
        self.reset()

    def reset(self) -> None:
        self.stats = Stats()
        self.received: deque[Json] = deque()
        self.attempts: Counter[str] = Counter()
        self.announced: deque[tuple[float, float]] = deque()  # each 429: (grace ends, wait ends)
        self.quiet_until, self.tokens, self.refilled = 0.0, math.inf, time.monotonic()

    def record(self, path: str, headers: dict[str, str], body: bytes) -> None:
        if self.config.record:
            self.received.append({"path": path, "headers": headers, "body": body.decode(errors="replace")})
        while len(self.received) > self.config.record:
            self.received.popleft()

    def admit(self) -> int:
        """Count an arrival and apply the outage and the limits. Return the status it earns."""
        config, now = self.config, time.monotonic()
        while self.announced and self.announced[0][0] <= now:
            self.quiet_until = max(self.quiet_until, self.announced.popleft()[1])
        self.stats.requests += 1
        self.stats.early_requests += now < self.quiet_until
        if config.outage:
            return 503
        refill = self.tokens + (now - self.refilled) * config.rps
        self.tokens, self.refilled = min(refill, max(config.rps, 1)) if config.rps else math.inf, now
        if self.tokens < 1 or 0 < config.concurrency <= self.in_flight:
            self.announced.append((now + config.grace, now + config.retry_after))
            return 429
        self.tokens -= 1
        return 200

    def draw(self, key: str) -> str | None:
        """Pick a fault from the seed, the step and the attempt, so that arrival order does not matter."""
        self.attempts[key] += 1
        roll = random.Random(f"{self.config.seed}/{key}/{self.attempts[key]}").random()
        for name in FAULTS:
            if (roll := roll - getattr(self.config, name)) < 0:
                self.stats.faults[name] = self.stats.faults.get(name, 0) + 1
                return name
        return None

    async def complete(self, api: Api, body: bytes, reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        config, stats = self.config, self.stats

        def count(status: int) -> None:
            stats.by_status[str(status)] = stats.by_status.get(str(status), 0) + 1

        def fail(status: int, *detail: str) -> None:
            count(status)
            headers = f"retry-after: {config.retry_after:g}\r\n" if status == 429 else ""
            out.write(json_response(status, api.error(status, *detail), headers))

        if (status := self.admit()) != 200:
            return fail(status, "Rate limit exceeded" if status == 429 else "Service unavailable")
        try:
            reply, key = plan(api, body, config)
        except Invalid as error:
            stats.invalid += 1
            return fail(400, *error.args)
        fault, streaming = self.draw(key), bool(reply.request.get("stream"))
        self.in_flight += 1
        self.open_streams += streaming
        stats.peak_concurrency = max(stats.peak_concurrency, self.in_flight)
        try:
            await asyncio.sleep(config.latency)
            if fault in ("p500", "p529") or (fault == "p_error" and not streaming):
                return fail(529, "Overloaded") if fault == "p529" else fail(500, "Internal server error")
            count(200)
            if streaming:
                await self.stream(api, reply, fault, out)
            else:
                response = json_response(200, api.whole(reply))
                out.write(response[: -(len(response.partition(b"\r\n\r\n")[2]) // 2)] if fault else response)
            await out.drain()
            stats.completed += fault is None
            if fault == "p_stall":
                while await reader.read(4096):  # until the client hangs up
                    pass
            elif fault == "p_reset":
                await asyncio.sleep(0.02)  # let the first half arrive
                if not out.is_closing():
                    linger = struct.pack("ii", 1, 0)
                    out.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
                    out.transport.abort()
            elif fault and not streaming:
                out.close()
        finally:
            self.in_flight -= 1
            self.open_streams -= streaming

    async def stream(self, api: Api, reply: Reply, fault: str | None, out: asyncio.StreamWriter) -> None:
        opening, middle, closing = api.stream(reply)
        events = opening + (middle[: len(middle) // 2] if fault else middle + closing)
        if fault == "p_error":
            events.append(api.event(api.error(529, "Overloaded")))
        frames = ["HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"]
        frames += [f"{len(event):x}\r\n{event}\r\n" for event in events]  # ASCII: characters are bytes
        if fault not in ("p_reset", "p_stall"):
            frames[-1] += "0\r\n\r\n"
        for index, frame in enumerate(frames if self.config.chunk_delay else ["".join(frames)]):
            if index:
                await asyncio.sleep(self.config.chunk_delay)
            out.write(frame.encode())
            await out.drain()

    def admin(self, method: str, path: str, body: bytes) -> bytes:
        if (method, path) == ("GET", "/stats"):
            live = {"in_flight": self.in_flight, "open_streams": self.open_streams, "cpu_s": time.process_time()}
            return json_response(200, asdict(self.stats) | live)
        if (method, path) == ("GET", "/requests"):
            return json_response(200, {"requests": list(self.received)})
        if (method, path) != ("POST", "/control"):
            return json_response(404, {"error": {"message": f"no route for {method} {path}"}})
        try:
            changes = {**json.loads(body)}
            reset = changes.pop("reset", False)
            self.config = replace(self.config, **changes)
        except (ValueError, TypeError, RecursionError) as error:
            return json_response(400, {"error": {"message": str(error)}})
        if reset:
            self.reset()
        return json_response(200, asdict(self.config))

    async def connection(self, reader: asyncio.StreamReader, out: asyncio.StreamWriter) -> None:
        counted = False
        try:
            while not out.is_closing():
                line, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
                method, target, version = line.split(" ")
                headers = {k.lower(): v.strip() for k, _, v in (text.partition(":") for text in lines if text)}
                length = int(headers.get("content-length", 0))
                if "transfer-encoding" in headers or not 0 <= length <= MAX_BODY:
                    raise ValueError(f"send a content-length of at most {MAX_BODY}")
                body, path = await reader.readexactly(length), target.partition("?")[0]
                if method == "POST" and path in ROUTES:
                    self.stats.connections += not counted
                    counted = True
                    self.record(path, headers, body)
                    await self.complete(ROUTES[path], body, reader, out)
                else:
                    out.write(self.admin(method, path, body))
                if headers.get("connection", "").lower() == "close" or version == "HTTP/1.0":
                    break
        except (ValueError, asyncio.LimitOverrunError) as error:
            out.write(json_response(400, {"error": {"message": f"bad HTTP: {error}"}}, "connection: close\r\n"))
        except (OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            pass  # the client left, or the lifetime is over
        finally:
            out.close()


async def serve(config: Config, port: int, lifetime: float) -> None:
    listener = await asyncio.start_server(Server(config).connection, "127.0.0.1", port, backlog=4096)
    print(listener.sockets[0].getsockname()[1], flush=True)
    await asyncio.sleep(lifetime)
    listener.close()
