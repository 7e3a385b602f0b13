"""The actor that sets the local model up and then lives as long as its server."""

from __future__ import annotations

import asyncio
import logging
import os
import sys
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass

from actors import Command, ProcessActor, open_process
from actors.lowlevel import log
from registry import Key
from runtime.errors import BeamtreeError
from runtime.providers.local._cache import OTHER_MODELS, Cache, check_local
from runtime.providers.local._ollama import Announcement, ollama_command, post
from runtime.providers.local._recipe import TEMPERATURE, is_demo, usable_window
from runtime.providers.local._settings import LocalSettings
from supervisors import Backoff, ChildSpec, RestartBudget


@dataclass(frozen=True, slots=True)
class LocalEndpoint:
    """The address of the local model's server.

    Good for one incarnation of the server. Under `url`, /v1 speaks Chat Completions, Responses and Messages.
    """

    url: str
    model: str
    context_window: int
    max_output_tokens: int
    parallel: int
    temperature: float = TEMPERATURE


def local_server_spec(settings: LocalSettings, key: Key) -> ChildSpec[LocalServer]:
    """The backoff keeps it within its budget, so it is never dropped, and never takes its supervisor down."""
    return ChildSpec(LocalServer, key, (settings,), backoff=Backoff(initial=0.2), budget=RestartBudget(10, 1.0))


class LocalServer(ProcessActor):
    """The actor that owns the local model's server.

    Starts at once, and comes up in the background. Failing to is an answer for its callers, not a crash.
    """

    def __init__(self, settings: LocalSettings) -> None:
        self._settings = settings
        self._facts: dict[str, object] = {"status": "starting"}

    async def init(self) -> None:
        self._attempt = self.start_task(self._come_up())

    async def endpoint(self) -> LocalEndpoint:
        """Wait until the model answers, which takes minutes at first use. Raises BeamtreeError.

        Callers share one attempt, which carries on if they give up. After a failure, the next call makes another.
        """
        if self._attempt.done():
            if isinstance(outcome := self._attempt.result(), LocalEndpoint):
                return outcome
            self._attempt = self.start_task(self._come_up())
        return self.defer(_outcome_of(self._attempt))

    def describe(self) -> Mapping[str, object]:
        return {**super().describe(), "weights": self._settings.weights, **self._facts}

    async def _come_up(self) -> LocalEndpoint | BeamtreeError:
        self._facts = {"status": "starting"}
        try:
            check_local(self._settings)
            cache = Cache(self._settings)
            if is_demo(self._settings):
                _tell(
                    "local_model.notice",
                    f"The local model, {self._settings.weights}, is small and of demo quality. "
                    f"For real work use {OTHER_MODELS}, or set other `weights` in the config.",
                )
            if not cache.is_ready():
                await self._set_up(cache)
            endpoint = await self._serve(cache)
        except (BeamtreeError, OSError) as error:
            failure = _explained(error)
            self._facts = {"status": "failed", "error": failure.message}
            return failure
        self._facts = {"url": endpoint.url, "context_window": endpoint.context_window}
        return endpoint

    async def _set_up(self, cache: Cache) -> None:
        self._facts = {"status": "setting up"}
        async with open_process(_setup_command(self._settings)) as setup:
            async for line in setup.stdout:
                step = line.decode(errors="replace").strip()
                self._facts = {"status": "setting up", "waiting_on": step}
                _tell("local_model.progress", f"Local model: {step}")
            ended = await setup.wait()
        if ended.status or not cache.is_ready():
            raise BeamtreeError("local_setup", ended.stderr[-1] if ended.status == 1 and ended.stderr else str(ended))

    async def _serve(self, cache: Cache) -> LocalEndpoint:
        self._facts = {"status": "starting", "waiting_on": "loading the model"}
        announcement = Announcement()
        async with AsyncExitStack() as stack:
            command = ollama_command(cache, "serve")
            server = await stack.enter_async_context(open_process(command, on_stderr=announcement.read))
            url = await announcement.wait_url(server)
            await _load(cache, url)
            self.exit_stack.push_async_exit(stack.pop_all())
        self.watch(server)
        window = usable_window(self._settings, cache.trained_window())
        return LocalEndpoint(url, cache.model, window, self._settings.max_output_tokens, self._settings.parallel)


async def _load(cache: Cache, url: str) -> None:
    """An empty prompt loads the weights, so that ones that do not work fail here and not in somebody's task."""
    try:
        await post(url, "/api/generate", model=cache.model)
    except BeamtreeError as error:
        raise BeamtreeError(error.kind, f"{error.message} (if its files are damaged, delete {cache.store})") from error


async def _outcome_of(attempt: asyncio.Task[LocalEndpoint | BeamtreeError]) -> LocalEndpoint:
    outcome = await asyncio.shield(attempt)
    if isinstance(outcome, BeamtreeError):
        raise type(outcome)(outcome.kind, outcome.message)
    return outcome


def _setup_command(settings: LocalSettings) -> Command:
    """It imports what this process would, and nothing from a current folder that this process ignores."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "HF_HUB_DISABLE_TELEMETRY": "1"}
    program = [sys.executable, "-P", "-m", "runtime.providers.local._setup"]
    return Command([*program, settings.model_dump_json()], env=env, pipes=True)


def _explained(error: BeamtreeError | OSError) -> BeamtreeError:
    if isinstance(error, BeamtreeError) and error.kind != "local_setup":
        return error
    return BeamtreeError(
        "local_setup",
        f"the local model could not be set up: {str(error).rstrip('.')}; "
        f"run it again to carry on, or choose another model with {OTHER_MODELS}",
    )


def _tell(event: str, message: str) -> None:
    """As a warning, which reaches stderr even in a host that has set up no logging."""
    log(logging.WARNING, event, message=message)
