"""Every command and option. Parsing imports none of the commands, so that each loads only what it needs."""

from __future__ import annotations

import argparse
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, NoReturn, get_args

from runtime._on_busy import OnBusy

from ._exit import CommandError, Status

_KEY = "an actor's key as `dump` shows it: session/role/index"
_TARGET = "a role, or role/index"
_OF_ONE_REPLICA = ("dump", "why", "inspect", "trace", "events", "dead-letters", "kill", "restart", "reload", "stop")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise CommandError(Status.USAGE, f"{message}; see `{self.prog} --help`")

    def flag(self, name: str, text: str) -> None:
        self.add_argument(name, action="store_true", help=text)

    def option(self, name: str, metavar: str, text: str, **more: Any) -> None:
        self.add_argument(name, metavar=metavar, help=text, **more)

    def operand(self, name: str, text: str, **more: Any) -> None:
        self.add_argument(name, metavar=name.upper(), help=text, **more)


class _Collect(argparse.Action):
    """Gathers a repeated option's pairs in a dictionary."""

    def __call__(self, _: object, namespace: argparse.Namespace, pair: Any, option_string: object = None) -> None:
        setattr(namespace, self.dest, (getattr(namespace, self.dest) or {}) | dict([pair]))


class _Subcommands:
    def __init__(self, parser: _Parser) -> None:
        self.parsers = parser.add_subparsers(title="commands", metavar="COMMAND")

    def add(self, name: str, module: str, text: str) -> _Parser:
        """The command is the function of that name in `module`, which takes its options as keywords."""
        command = self.parsers.add_parser(name, help=text, description=text, allow_abbrev=False)
        command.set_defaults(command=(module, name.replace("-", "_")))
        place = command.add_argument_group("where")
        place.add_argument("--config", metavar="FILE", type=_path, help="default: beamtree.toml, if present")
        place.add_argument(
            "--state-dir", metavar="DIR", type=_path, help="default: BEAMTREE_STATE_DIR, the config's, then the user's"
        )
        if name in _OF_ONE_REPLICA:
            place.add_argument("--pid", metavar="PID", type=_count, help="one of the replicas that share the folder")
        return command


@cache
def _parsers(version: str) -> tuple[_Parser, Mapping[str, _Parser]]:
    """The program's parser, and each command's."""
    parser = _Parser(
        prog="beamtree",
        description="A supervision runtime for LLM agents. With no command, runs the daemon.",
        epilog="Exit status: 0 done, 1 the work failed, 2 bad usage or config, 3 no daemon where one is needed.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version)
    commands = _Subcommands(parser)
    for add in (_add_work, _add_looking, _add_sessions, _add_acting, _add_setup):
        add(commands)
    return parser, commands.parsers.choices


def parse(arguments: Sequence[str]) -> dict[str, Any]:
    parser, known = _parsers(_version() if "--version" in arguments else "")
    name, *rest = arguments or ["serve"]
    if name in ("-h", "--help", "--version"):
        parser.parse_args([name])
    if name.startswith("-"):
        name, rest = "serve", [name, *rest]
    if name not in known:
        from runtime._settings import suggest

        raise CommandError(Status.USAGE, f"there is no command {name!r}; {suggest(name, known)}")
    options, extra = known[name].parse_known_args(rest)
    if extra:
        known[name].error(_unexpected(extra[0], known[name].format_usage(), is_command=extra[0] in known))
    return vars(options)


def _add_work(commands: _Subcommands) -> None:
    serve = commands.add("serve", "_serve", "Run the daemon in the foreground, and resume unfinished runs")
    serve.option(
        "--http", "HOST:PORT", "also serve the dashboard and HTTP API, here or as in the config", nargs="?", const=""
    )
    serve.option("--model", "P/M", "the model for roles that name none")
    serve.option("--workers", "N", "spread sessions over this many processes, on Ray", type=_count)

    run = commands.add("run", "_run", "Run a task, on the daemon if there is one")
    run.operand("task", "the task; - reads it from standard input")
    _add_request_options(run)
    run.option("--id", "ID", "name the run; with a known id, attach to that run or print its result")
    run.option(
        "--file", "FILE", "put this text file into the session; may be repeated",
        type=_path, action="append", dest="files", default=[],
    )  # fmt: skip
    _add_attach(run, "the task")
    run.flag("--detach", "print the run's id and leave it to the daemon")
    run.flag("--json", "print the result as JSON")
    run.flag("--verbose", "tell each delegation and return")
    run.flag("--chaos", "kill working agents at random, to watch them come back")

    retry = commands.add("retry", "_rerun", "Run again what a run did not finish, and keep what it did")
    fork = commands.add("fork", "_rerun", "Run again from one step of a run, in a new session")
    for command in (retry, fork):
        command.operand("id", "the run's id")
    retry.option("--model", "P/M", "the model for roles that name none")
    fork.option("--step", "STEP_ID", "keep what came before this step; `show --steps` lists them", required=True)
    fork.option("--prompt", "TEXT", "the prompt for the role of that step's agent")
    fork.option("--model", "P/M", "the model for that role")
    fork.option("--message", "TEXT", "say this to that agent first")
    fork.option("--id", "ID", "name the fork; with a known id, attach to it or print its result", dest="new_id")
    for command in (retry, fork):
        command.option("--timeout", "TIME", "give up after this long, in place of the original's", type=_duration)
        _add_limit(command, "set one of the run's own limits")
        command.flag("--detach", "print the new run's id and leave it to the daemon")
        command.flag("--json", "print the result as JSON")
        command.flag("--verbose", "tell each delegation and return")

    batch = commands.add("batch", "_batch", "Run one task a line, and print one JSON result a line")
    batch.operand("file", "text or JSON Lines; - is standard input", type=_path)
    _add_request_options(batch)
    _add_attach(batch, "each task that names none")
    batch.flag("--retry-failed", "run again the lines that ended badly in an earlier batch")

    chat = commands.add("chat", "_chat", "Talk with a lead agent in one session")
    _add_request_options(chat)


def _add_attach(command: _Parser, what: str) -> None:
    about = f"send this image or PDF with {what}; may be repeated"
    command.option("--attach", "FILE", about, type=_path, action="append", default=[])


def _add_limit(command: _Parser, about: str) -> None:
    command.option("--limit", "KEY=N", f"{about}; may be repeated", type=_limit, action=_Collect, dest="limits")


def _add_request_options(command: _Parser) -> None:
    who = command.add_mutually_exclusive_group()
    who.add_argument("--role", metavar="R", help="give the work to one agent of this role")
    who.add_argument("--team", metavar="T", help="give the work to this team")
    command.option("--model", "P/M", "the model for roles that name none, as provider/model")
    command.option("--session", "S", "carry on this session's conversation")
    command.option("--instructions", "TEXT", "add this to every agent's prompt", default="")
    command.option("--data", "JSON", "an object for tools to read as ctx.data; no model sees it", type=_json_object)
    command.option(
        "--on-busy", "HOW", "if the session has an unfinished run: parallel, queue, steer, interrupt or reject",
        choices=get_args(OnBusy),
    )  # fmt: skip
    command.flag("--plan", "write a plan of steps first, then run them")
    command.option("--depth", "N", "lower the limit on delegation depth", type=_count)
    command.option("--timeout", "TIME", "give up on a run after this long, such as 90s or 5m", type=_duration)
    command.option("--account", "A", "whose work it is: it gets that account's turns, key and spending")
    _add_limit(command, "lower one of the limits, as in cost_per_day=5")


def _add_looking(commands: _Subcommands) -> None:
    dump = commands.add("dump", "_dump", "Show the supervision tree and the providers")
    dump.option("--session", "S", "only this session's actors")
    dump.option("--role", "R", "only actors of this role")
    dump.option("--run", "ID", "only this run's agents")
    dump.flag("--stuck", "only actors that have work but make no progress")
    dump.option("--stuck-after", "TIME", "how long without progress counts as stuck (default: 10s)", type=_duration)
    dump.flag("--prompts", "show tasks and TODOs, which are otherwise hidden")
    dump.option(
        "--top", "BY", "list the actors with the most cpu (the default), mailbox or restarts",
        nargs="?", const="cpu", choices=("cpu", "mailbox", "restarts"),
    )  # fmt: skip
    dump.flag("--watch", "refresh every second")
    dump.flag("--offline", "read the journal of a daemon that is not running")

    why = commands.add("why", "_dump", "Follow an actor's or a run's waits down to their cause")
    why.operand("key", f"{_KEY}; or a run's id")
    why.flag("--prompts", "show tasks and outputs, which are otherwise hidden")

    inspect = commands.add("inspect", "_inspect", "Show an actor's state, queued messages, links and monitors")
    trace = commands.add("trace", "_inspect", "Print an actor's messages as it handles them")
    for command in (inspect, trace):
        command.operand("key", _KEY)
        command.flag("--prompts", "show values, and not only their types")
    trace.option("--count", "N", "stop after this many messages (default: 100)", type=_count, default=100)
    trace.option("--for", "TIME", "stop after this long (default: 1m)", type=_duration, default=60.0, dest="seconds")

    events = commands.add("events", "_events", "List the latest events, or follow them")
    events.flag("--follow", "print events as they happen")
    events.option("--session", "S", "only this session's")
    events.option("--run", "ID", "only this run's")
    events.option("--key", "KEY", "only this agent's or actor's")
    events.option("--type", "TYPE", "only this type; may be repeated", action="append", dest="types", default=[])
    events.option("--limit", "N", "how many past events (default: 100)", type=_count, default=100)
    events.option(
        "--after", "SEQ", "with --run: its events since that number, from the journal; 0 for all", type=_count
    )

    runs = commands.add("runs", "_history", "List the latest runs, or search for some")
    runs.option("--session", "S", "only this session's")
    runs.flag("--unfinished", "only those that have not finished")
    runs.option("--status", "S", "only those with this status; may be repeated", action="append", default=[])
    runs.option("--role", "R", "only those that were given to this role")
    runs.option("--team", "T", "only those that were given to this team")
    runs.option("--account", "A", "only this account's")
    runs.option("--error", "KIND", "only those that ended with this kind of error")
    runs.option("--origin", "ID", "only this run's retries and forks")
    runs.option("--since", "TIME", "only those accepted since then, as in 2h, 'yesterday 22:00' or 2030-01-31")
    runs.option("--until", "TIME", "only those accepted before then")
    runs.option("--text", "TEXT", "only those with this in their id, session, task, output or error")
    runs.option("--cursor", "C", "the next page, as the last one gave it")
    runs.option("--limit", "N", "how many (default: 50)", type=_count, default=50)
    runs.flag("--prompts", "show their tasks")

    show = commands.add("show", "_history", "Show one run's delegation tree and result")
    show.operand("id", "the run's id")
    form = show.add_mutually_exclusive_group()
    for name, text in (("json", "JSON"), ("mermaid", "a Mermaid flowchart"), ("markdown", "a Markdown report")):
        form.add_argument(f"--{name}", action="store_const", dest="form", const=name, help=f"print {text}")
    show.flag("--steps", "show every step: tasks, requests, replies, tool calls, approvals and more")
    show.option("--step", "STEP_ID", "show that step alone, with its whole request")
    show.option("--agent", "AGENT_ID", "show the steps of that agent alone")
    show.flag("--requests", "show the steps with each request whole, and not only what is new in it")

    export = commands.add("export", "_steps", "Write all that the journal has of a run as JSON, for a test to replay")
    export.operand("id", "the run's id")
    export.option("--output", "FILE", "write to this file, and not to stdout", type=_path)

    schedules = commands.add("schedules", "_schedules", "List the schedules, or fire one now")
    schedules.option("--fire", "NAME", "fire this schedule now")
    schedules.flag("--json", "print JSON")

    spending = commands.add("spending", "_spending", "List what accounts have spent, by UTC day")
    spending.option("--account", "A", "only this account's")
    spending.option("--days", "N", "for how many days (default: 30)", type=_count, default=30)
    spending.option("--until", "DAY", "the last of them, such as 2030-01-31 (default: today)")
    spending.flag("--json", "print JSON")

    letters = commands.add("dead-letters", "_dump", "List the latest messages that nobody handled")
    for command in (dump, why, inspect, trace, events, runs, letters):
        command.flag("--json", "print JSON")


def _add_sessions(commands: _Subcommands) -> None:
    files = commands.add("files", "_sessions", "List a session's files, or write them into a folder")
    files.operand("session", "the session, as `runs` shows it")
    form = files.add_mutually_exclusive_group()
    form.add_argument("--to", metavar="DIR", type=_path, help="write them there, over files of the same names")
    form.add_argument("--json", action="store_true", help="print their texts as JSON")

    transcript = commands.add("transcript", "_sessions", "Show a session's conversation")
    transcript.option("--limit", "N", "how many of the latest turns (default: 1000)", type=_count, default=1000)
    transcript.flag("--json", "print JSON")
    forget = commands.add("forget", "_sessions", "Cancel a session's unfinished runs, and erase it for good")
    for command in (transcript, forget):
        command.operand("session", "the session, as `runs` shows it")

    memory = commands.add("memory", "_sessions", "List a role's notes, or delete one")
    memory.operand("role", "the role's name")
    memory.option("--session", "S", "those that it keeps within this session, not those that all sessions share")
    form = memory.add_mutually_exclusive_group()
    form.add_argument("--delete", metavar="ID", help="delete this note")
    form.add_argument("--json", action="store_true", help="print JSON")


def _add_acting(commands: _Subcommands) -> None:
    kill = commands.add("kill", "_act", "End an actor at once; its supervisor takes that for a crash")
    kill.operand("key", _KEY)
    restart = commands.add("restart", "_act", "Restart an actor and all below it, or start one that was dropped")
    restart.operand("key", _KEY)
    cancel = commands.add("cancel", "_act", "End a run and all its agents")
    cancel.operand("id", "the run's id")
    cancel.flag("--offline", "even if no daemon is running, so that the next one does not resume the run")

    send = commands.add("send", "_act", "Give a run or working agents a message, or answer a question")
    send.operand("text", "the message; with --topic or --question, yes and no are sent as true and false")
    to = send.add_mutually_exclusive_group(required=True)
    to.add_argument("--session", metavar="S", help="to this session's agents")
    to.add_argument("--key", metavar="KEY", help="to one agent")
    to.add_argument("--run", metavar="ID", help="to this run")
    send.option("--role", "R", "with --session: only to agents of this role")
    send.option("--topic", "TOPIC", "for the code that receives on this topic; needs --run or --key")
    send.option("--question", "ID", "with --run: answer this question and no other")
    send.option("--id", "ID", "name the message; one id is delivered once, so sending it again is safe")
    _add_attach(send, "the message")
    send.flag("--json", "TEXT is a JSON value")

    resolve = commands.add("resolve", "_act", "Decide a step whose outcome is unknown, or at which code has diverged")
    resolve.operand("id", "the run's id")
    how = resolve.add_mutually_exclusive_group(required=True)
    how.add_argument("--result", metavar="JSON", help="go on as if the step had returned this")
    how.add_argument("--retry", action="store_true", help="run the step again; or forget the recorded call")
    how.add_argument("--reuse", action="store_true", help="give the changed call the recorded call's result")
    resolve.option("--step", "STEP", "the step's id, if the run waits on several")

    suppress = commands.add("suppress", "_act", "Pause agents for some of their session's turns")
    release = commands.add("release", "_act", "End a suppression")
    for command in (suppress, release):
        command.operand("target", f"with --session, {_TARGET}; otherwise {_KEY}")
        command.option("--session", "S", "the target's session")
    suppress.option("--reason", "TEXT", "shown in `dump`")
    suppress.option("--turns", "N", "for how many turns (default: 3)", type=_count)
    for command in (kill, restart, suppress):
        command.option("--run", "ID", "only if the agent at that key is still this run's")

    approve = commands.add("approve", "_act", "Let a run's waiting tool call go ahead")
    deny = commands.add("deny", "_act", "Refuse a run's waiting tool call")
    for command in (approve, deny):
        command.operand("id", "the run's id")
        command.option("--call", "CALL", "the call's id, if the run waits on several")
    approve.option("--arguments", "JSON", "run it with this object in place of all its own arguments")
    deny.option("--reason", "TEXT", "what the model is told", default="")

    commands.add("reload", "_act", "Have each daemon in the folder read its config again, as SIGHUP does")
    commands.add("stop", "_act", "Drain and stop each daemon in the folder, and wait until it has gone")


def _add_setup(commands: _Subcommands) -> None:
    commands.add("init", "_setup", "Write a starter config")
    check = commands.add("check", "_setup", "Report every problem in the config")
    check.flag("--runs", "also replay every unfinished run against this code and config, with no effect")
    check.option("--model", "P/M", "with --runs: the model that `serve` will be given")
    check.option("--timeout", "TIME", "with --runs: when a run's code counts as hung (default: 20s)", type=_duration)
    check.flag("--allow-unknown", "with --runs: pass although some runs cannot be told")
    check.flag("--prompts", "with --runs: show the arguments of steps")
    check.flag("--json", "with --runs: print JSON")


def _unexpected(word: str, usage: str, *, is_command: bool) -> str:
    if is_command:
        return f"options go after the command's name, as in `beamtree {word} --config FILE`"
    if not word.startswith("-"):
        return f"{word!r} is one argument too many; put quotes around text that has spaces"
    import difflib
    import re

    name = word.partition("=")[0]
    close = difflib.get_close_matches(name, re.findall(r"--[a-z-]+", usage), n=1, cutoff=0.7)
    if close == [name]:
        return f"{name} comes after `--`, which ends the options; move it before"
    return f"there is no option {name}" + (f" (did you mean {close[0]}?)" if close else "")


def _version() -> str:
    from importlib.metadata import version

    return f"beamtree {version('beamtree')}"


def split_key(text: str) -> tuple[str, str, int] | None:
    """A key's session, role and index. The registry's own parser would load the kernel."""
    parts = text.rsplit("/", 2)
    return (parts[0], parts[1], int(parts[2])) if len(parts) == 3 and parts[2].isdecimal() else None


def _path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(text)


def _json_object(text: str) -> dict[str, Any]:
    import json

    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("""it is no JSON object; write it as in '{"tenant": "acme"}'""")


def _count(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def _limit(text: str) -> tuple[str, str]:
    name, _, value = (part.strip() for part in text.partition("="))
    if not (name and value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a key and a value, such as steps_per_run=20")
    return name, value


def _duration(text: str) -> float:
    from runtime._settings import parse_duration

    try:
        return parse_duration(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
