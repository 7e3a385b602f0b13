"""The programs as roles, and a service that is both their model and their shop."""

import json
import re
import threading
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

from benchmarks.peers import ENVIRONMENT, PEERS
from tests.support.faultline._apis import ROUTES
from tests.support.faultline._conversation import Invalid, Reply, dumps, validate
from tests.support.processes import QUICK_START

INSTALLED = PEERS / "foreign"


@dataclass(frozen=True)
class Program:
    """`points` are all the requests and tool calls of one order. A request is named by who makes it, and its number."""

    file: str
    api: str
    points: tuple[str, ...]

    def role(self, shop_url):
        """The keys of its table. Its model is on the provider that is named as its protocol."""
        assert (INSTALLED / ".has-peers").exists(), "run `make peers` first"
        interpreter = "node" if self.file.endswith(".cjs") else str(INSTALLED / "bin" / "python")
        env = {"SHOP_URL": shop_url, "NODE_PATH": str(INSTALLED / "node_modules"), "PYTHONDONTWRITEBYTECODE": ""}
        return {
            "command": [interpreter, str(Path(__file__).parent / "programs" / self.file)],
            "model": f"{self.api}/m",
            "env": ENVIRONMENT | env | {"PYTHONPATH": QUICK_START},
        }


_TWO_TOOLS = ("clerk 0", "charge", "clerk 1", "ship", "clerk 2")
PROGRAMS = {
    "pydantic_ai": Program(
        "on_pydantic_ai.py",
        "openai-chat",
        ("clerk 0", "charge", "clerk 1", *["reviewer 0", "lookup", "reviewer 1"] * 2, "clerk 2"),
    ),
    "langgraph": Program("on_langgraph.py", "openai-chat", _TWO_TOOLS),
    "openai_agents": Program(
        "on_openai_agents.py", "openai-responses", ("clerk 0", "charge", "clerk 1", "packer 2", "ship", "packer 3")
    ),
    "javascript": Program("on_javascript.cjs", "anthropic", _TWO_TOOLS),
}
APIS = {each.api for each in PROGRAMS.values()}


def order_in(subject):
    """A subagent's subject is its order and more."""
    return subject.partition(":")[0]


class Service(ThreadingHTTPServer):
    """Its model calls each tool that is offered once, in order, and then says `SUBJECT is done`.

    Attributes:
        passed: For each (subject, point), how often a tool had its effect or a request was answered.
        last: For each subject, its latest conversation.
        tokens: All that it has charged for.
        barriers: By tool, where its calls wait for one another.
    """

    request_queue_size = 512

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.passed, self.last, self.invalid, self.held = Counter(), {}, [], []
        self.tokens, self.barriers = 0, {}
        self._holds, self._closed = set(), threading.Event()
        self._ids, self._lock = count(), threading.Lock()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self._closed.set()
        for barrier in self.barriers.values():
            barrier.abort()
        self.shutdown()
        self.server_close()

    def provider(self, api):
        return {"api": api, "base_url": self.url if api == "anthropic" else f"{self.url}/v1"}

    def hold(self, holds):
        """At each (order, point), a request is never answered, and a tool never returns from its effect."""
        self.held, self._holds = [], set(holds)

    def answer(self, path, body):
        """The status, type and text of the response, or None to hang up."""
        if path not in ROUTES:
            self._pass(body, tool := path.strip("/"))
            if tool in self.barriers:
                self.barriers[tool].wait()
            return None if self._hold(body, tool) else (200, "text/plain", f"{tool} went well")
        api, request = ROUTES[path], json.loads(body)
        try:
            validate(steps := list(api.steps(request)))
        except Invalid as error:
            self.invalid.append(f"{error}: {body}")
            return 400, "application/json", dumps(api.error(400, str(error)))
        subject = next(text for kind, text in steps if kind == "user")
        point = f"{re.findall('You are the ([a-z]+)', body)[0]} {sum(kind == 'result' for kind, _ in steps)}"
        if self._hold(subject, point):
            return None
        size = len(dumps([request.get(part) for part in api.context])) // 4
        self._pass(subject, point, size + 1)
        said = self.last[subject] = dumps(request[api.context[-1]])
        tools = api.tools(request)
        tool = next((name for name in tools if f'"name":"{name}"' not in said), None)
        text = dumps(dict.fromkeys(tools[tool].get("properties", ()), subject)) if tool else f"{subject} is done"
        reply = Reply(str(next(self._ids)), request, [text], tool, size)
        if request.get("stream"):
            return 200, "text/event-stream", "".join(event for part in api.stream(reply) for event in part)
        return 200, "application/json", dumps(api.whole(reply))

    def _pass(self, subject, point, tokens=0):
        with self._lock:
            self.passed[subject, point] += 1
            self.tokens += tokens

    def _hold(self, subject, point):
        if (order_in(subject), point) not in self._holds:
            return False
        self.held.append((subject, point))
        return self._closed.wait()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        if response := self.server.answer(self.path.partition("?")[0], body):
            status, kind, text = response
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("content-type", kind)
                self.send_header("content-length", str(len(text.encode())))
                self.end_headers()
                self.wfile.write(text.encode())

    def log_message(self, *_):
        pass
