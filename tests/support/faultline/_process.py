"""The service in a process of its own, so that its CPU, threads and sockets are not counted as the product's."""

from __future__ import annotations

import http.client
import json
import subprocess
from pathlib import Path
from typing import Any, Self

from tests.support.forks import python

from ._conversation import Json

_CHECKOUT = Path(__file__).parents[3]
_IMPORTS = ("argparse", f"{__package__}._server")


class Faultline:
    """Starts at once. `options` are the fields of `Config`; `port` 0 picks a free one."""

    def __init__(self, *, port: int = 0, lifetime: float = 600, **options: Any) -> None:
        command = ["-m", __package__, f"--port={port}", f"--lifetime={lifetime}"]
        self._process = python(*command, imports=_IMPORTS, cwd=_CHECKOUT, stdout=subprocess.PIPE)
        assert self._process.stdout
        with self._process.stdout as output:
            self.port = int(output.readline())
        self.anthropic_url = self.url = f"http://127.0.0.1:{self.port}"
        self.openai_url = f"{self.url}/v1"
        self.control(**options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()

    def base_url(self, api: str = "openai-chat") -> str:
        return self.anthropic_url if api == "anthropic" else self.openai_url

    def provider(self, api: str = "openai-chat", **settings: Any) -> Json:
        """The keys of a `[providers.NAME]` table that points here."""
        return {"api": api, "base_url": self.base_url(api), **settings}

    def control(self, **changes: Any) -> Json:
        """Change options. `reset=True` also clears the counters and the record, and restarts the fault draws."""
        return self._ask("POST", "/control", json.dumps(changes))

    def stats(self) -> Json:
        """The fields of `Stats`, with `in_flight`, `open_streams` and `cpu_s`."""
        return self._ask("GET", "/stats")

    def requests(self) -> list[Json]:
        """The latest `record` requests, oldest first, each with its `path`, `headers` and parsed `body`."""
        return [{**each, "body": json.loads(each["body"])} for each in self._ask("GET", "/requests")["requests"]]

    def _ask(self, method: str, path: str, body: str | None = None) -> Json:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        try:
            connection.request(method, path, body)
            response = connection.getresponse()
            data: Json = json.load(response)
        finally:
            connection.close()
        if response.status != 200:
            raise ValueError(data["error"]["message"])
        return data
