"""Running ollama privately, and talking to it."""

from __future__ import annotations

import asyncio
import importlib
import os
import re
from typing import Any

from actors import Command, ProcessGroup
from runtime.errors import BeamtreeError
from runtime.providers.local._cache import Cache

_START_SECONDS = 120
_LISTENING = re.compile(r"Listening on (127\.0\.0\.1:\d+)")
# What finds libraries and GPUs. API keys, proxies and the settings of the user's own ollama stay out.
_INHERITED = ("PATH", "TMPDIR", "LD_", "DYLD_", "CUDA_", "HIP_", "ROCR_", "HSA_", "GGML_", "GPU_")


def ollama_command(cache: Cache, *args: str, url: str = "127.0.0.1:0") -> Command:
    """On port 0 the server picks a free port itself, so no other program can take it first."""
    program = cache.ollama()
    if program is None:
        raise BeamtreeError("local_setup", f"ollama has gone from PATH and from {cache.root}; run the task again")
    env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)} | {
        "HOME": str(cache.home),
        "OLLAMA_HOST": url,
        "OLLAMA_MODELS": str(cache.store),
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_NOPRUNE": "1",  # Another process may be half way through adding a model.
        "OLLAMA_NUM_PARALLEL": str(cache.settings.parallel),
    }
    return Command([program, *args], env=env)


class Announcement:
    """The address that a starting server writes to its stderr."""

    def __init__(self) -> None:
        self._url: asyncio.Future[str] = asyncio.get_running_loop().create_future()

    def read(self, line: str) -> None:
        if not self._url.done() and (match := _LISTENING.search(line)):
            self._url.set_result(f"http://{match[1]}")

    async def wait_url(self, server: ProcessGroup) -> str:
        ended = asyncio.ensure_future(server.wait())
        either: list[asyncio.Future[Any]] = [self._url, ended]
        try:
            await asyncio.wait(either, timeout=_START_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            ended.cancel()
        if self._url.done():
            return self._url.result()
        cause = server.stderr[-1] if server.stderr else "it gave no reason"
        raise BeamtreeError("local_setup", f"{server.command.program} did not start: {cause}")


async def post(url: str, path: str, **body: object) -> dict[str, Any]:
    await asyncio.to_thread(importlib.import_module, "aiohttp")  # it loads the certificates, which would block the loop
    import aiohttp

    try:
        async with aiohttp.ClientSession() as http, http.post(url + path, json=body | {"stream": False}) as response:
            answer: dict[str, Any] = await response.json(content_type=None)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise BeamtreeError("local_setup", f"ollama did not answer {path}: {error!r}") from error
    if "error" in answer:
        raise BeamtreeError("local_setup", f"ollama refused {path}: {answer['error']}")
    return answer
