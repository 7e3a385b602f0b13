"""A role's command: another program, in a process of its own, as the role's body.

It runs in the role's folder, with our environment less our keys.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import os
import re
import shutil
import sys
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path

from actors import Command, ProcessExited, ProcessGroup, open_process
from actors.lowlevel import log, real_work
from runtime.agents._context import AgentContext
from runtime.agents._entries import Warned
from runtime.agents._role import Role
from runtime.calls import LiveContext
from runtime.errors import BeamtreeError, UsageError

_READ_BYTES = 2**16
_STDERR_CHARS = 800  # a crash's reason is cut at 1,000, and a traceback's point is at its end
_PERMANENT_ERRORS = (errno.ENOENT, errno.EACCES, errno.ENOTDIR, errno.ENOEXEC, errno.E2BIG)
_USUAL_SECRETS = re.compile(
    r"(AZURE_)?(OPENAI|ANTHROPIC)_\w*(KEY|TOKEN|SECRET|HEADERS)|AWS_BEARER_TOKEN_BEDROCK|RAY_AUTH_TOKEN"
)
_SHORTEST_SECRET = 8  # a placeholder such as "1" is no key, and other variables hold it by chance
# LangChain and LiteLLM read these before the SDKs' own.
_SYNONYMS = {
    "OPENAI_API_BASE": "OPENAI_BASE_URL",
    "ANTHROPIC_API_URL": "ANTHROPIC_BASE_URL",
    "ANTHROPIC_API_BASE": "ANTHROPIC_BASE_URL",
}


@asynccontextmanager
async def command_slot(context: AgentContext) -> AsyncIterator[None]:
    """Wait for room under `limits.commands`."""
    slots, most = context.services.slots, context.limits.commands
    slot = slots.ask(context.process, most)
    try:
        with context.waiting("queued", f"room for its command (limits.commands is {most})"):
            await slot.granted
        yield
    finally:
        slots.release(slot)


async def run_command(task: str, given: LiveContext) -> str:
    """The program's stdout. Any exit status but 0 raises ProcessExited, which is a crash of the agent."""
    context = given.caller
    assert isinstance(context, AgentContext)
    agent, settings = context.process, context.run.settings
    await _warn_of_what_is_left_out(context)
    await context.run.prepare_access()
    endpoint = given.endpoint
    ids = {"BEAMTREE_RUN": given.run, "BEAMTREE_SESSION": given.session, "BEAMTREE_ACCOUNT": given.account or ""}
    env = environment_of(agent.role, settings.secret_variables, {**endpoint.env, **ids})
    hide = partial(_without, [endpoint.token, *(env[name] for name in agent.role.pass_env)])
    command = Command(agent.role.command or (), env, folder_of(agent.role, settings.search_path), pipes=True)
    async with AsyncExitStack() as stack:
        stack.enter_context(real_work())
        process = await _start(stack, command, str(agent.key), hide)
        context.pid = process.pid
        stack.callback(setattr, context, "pid", None)
        process.stdin.write(task.encode())
        process.stdin.close()
        output = await _read_all(process.stdout, command.program, context.limits.command_output_bytes)
        ended = await process.wait()
    if ended.status:
        raise ProcessExited(ended.program, ended.status, _end_of(hide(" | ".join(ended.stderr))))
    return _without([endpoint.token], output.decode("utf-8-sig", "backslashreplace").rstrip("\r\n"))


async def _start(stack: AsyncExitStack, command: Command, key: str, hide: Callable[[str], str]) -> ProcessGroup:
    def on_stderr(line: str) -> None:
        log(logging.DEBUG, "command.output", key=key, line=hide(line))

    def on_dropped(lines: int, size: int) -> None:
        log(logging.DEBUG, "command.output_dropped", key=key, lines=lines, bytes=size)

    try:
        return await stack.enter_async_context(open_process(command, on_stderr=on_stderr, on_dropped=on_dropped))
    except OSError as error:
        if error.errno not in _PERMANENT_ERRORS:  # such as too many open files, which a restart may get past
            raise
        why = f"{error.filename or command.program} cannot be used: {error.strerror}"
        raise UsageError("bad_role", f"{why}; mend the role's command or cwd") from None


async def _read_all(stdout: asyncio.StreamReader, program: str, most: int) -> bytearray:
    output = bytearray()
    while data := await stdout.read(_READ_BYTES):
        output += data
        if len(output) > most:
            remedy = "send its logs to stderr, or raise limits.command_output_bytes"
            raise BeamtreeError("too_large", f"{program} wrote more than {most:,} bytes to stdout; {remedy}")
    return output


async def _warn_of_what_is_left_out(context: AgentContext) -> None:
    agent = context.process
    parts = {
        "attachments": agent.role.attachments and agent.attachments,
        "instructions": context.run.settings.instructions,
    }
    left_out = " and ".join(name for name, given in parts.items() if given)
    warning = f"{agent.name} is a command, so it was given the task's text without its {left_out}"
    if left_out and warning not in context.history.warnings:
        await context.commit(Warned(text=warning))


def _without(secrets: Iterable[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, "[hidden]") if len(secret) >= _SHORTEST_SECRET else text
    return text


def _end_of(text: str) -> list[str]:
    return [text if len(text) <= _STDERR_CHARS else f"...{text[-_STDERR_CHARS:]}"] if text else []


def environment_of(role: Role, secret_variables: Collection[str], ours: Mapping[str, str]) -> dict[str, str]:
    """The command's variables: ours, less any that holds a key. Raises UsageError if one in `pass_env` is not set."""
    check_variables(role)
    secret = {name for name in os.environ if name in secret_variables or _USUAL_SECRETS.fullmatch(name)}
    keys = {word for name in secret for word in os.environ[name].split() if len(word) >= _SHORTEST_SECRET}
    env = {
        name: value
        for name, value in os.environ.items()
        if name in role.pass_env or (name not in secret and keys.isdisjoint(value.split()))
    }
    env |= {
        **(role.env or {}),
        "PATH": _path_of(role),
        **ours,
        **{name: ours[same] for name, same in _SYNONYMS.items()},
    }
    unproxied = ",".join(filter(None, [env.get("no_proxy") or env.get("NO_PROXY"), "127.0.0.1"]))
    return env if unproxied.startswith("*,") else env | {"no_proxy": unproxied, "NO_PROXY": unproxied}


def folder_of(role: Role, config_folder: Path | None) -> Path:
    return Path(config_folder or "", role.cwd or "")


def check_program(role: Role, config_folder: Path | None) -> None:
    """Raise UsageError if the command could not be started."""
    if not role.command:
        return
    folder, program = folder_of(role, config_folder).absolute(), role.command[0]
    if not folder.is_dir():
        raise UsageError("bad_role", f"there is no folder {folder} to run it in; make it, or mend cwd")
    if os.sep not in program:
        if not any(shutil.which(folder / each / program) for each in _path_of(role).split(os.pathsep)):
            remedy = "give each argument as an item of its own" if " " in program else "install it, or give its path"
            raise UsageError("bad_role", f"there is no program {program!r} on the PATH; {remedy}")
    elif not (folder / program).is_file():
        raise UsageError("bad_role", f"there is no program {folder / program}; mend its path")
    elif not os.access(folder / program, os.X_OK):
        raise UsageError("bad_role", f"{folder / program} is not executable; use chmod +x, or name its interpreter")


def check_variables(role: Role) -> None:
    if missing := [name for name in role.pass_env if name not in os.environ]:
        raise UsageError("missing_key", f"pass_env names {missing[0]}, which is not set; export it")


def _path_of(role: Role) -> str:
    """The command's PATH. Our own Python is last on it, since a service rarely activates its virtual environment."""
    return (role.env or {}).get("PATH") or os.pathsep.join([*os.get_exec_path(), str(Path(sys.executable).parent)])
