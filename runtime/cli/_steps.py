"""`show --steps` and `export`: all that a run did, with or without a daemon."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from runtime.control import answers
from runtime.control import operations as ops

from ._access import read
from ._exit import CommandError, Status
from ._layout import Json, attached, count, duration, facts, failure, moment, spent, status
from ._paths import Paths
from ._terminal import note, one_line, out, out_json, safe, styled
from ._waiting import agent_name

_PAGE = 10_000
_STATUSES = {"open": "yellow", "failed": "red", "unknown": "yellow"}
_TEXT_LABELS = {"model": "reply", "approval": "reason", "step": "call", "crash": "reason", "result": "answer"}


async def show_steps(paths: Paths, wanted: ops.Steps, form: str | None) -> None:
    if form not in (None, "json"):
        raise CommandError(Status.USAGE, f"steps are shown as text or with --json; leave out --{form}")
    answer = await _all_pages(paths, replace(wanted, limit=_PAGE))
    if form == "json":
        return out_json(answer)
    out(facts(styled(f"run {answer['id']}", bold=True), status(answer["status"]), spent(answer["usage"])))
    out(*(styled(each, "yellow") for each in answer["lacks"]))
    by_agent: dict[str, list[answers.Json]] = {}
    for step in answer["steps"]:
        by_agent.setdefault(step["agent"], []).append(step)
    for id, steps in by_agent.items():
        name = agent_name(key) if (key := steps[0]["key"]) else "coordinator"
        out("", facts(styled(name, bold=True), styled(f"agent {id}", dim=True), moment(steps[0]["at"])))
        for step in steps:
            out("", *_step_lines(step))
    return None


async def export(paths: Paths, id: str, output: Path | None) -> None:
    text = _document_text(await read(paths, ops.Export(id)))
    if output is None:
        return out(text)
    try:
        _write(output, f"{text}\n")
    except OSError as error:
        raise CommandError(Status.USAGE, f"cannot write {output}: {error.strerror}; name another --output") from None
    return note(f"Wrote {output}. It holds the run's prompts, data and tool results: read it before you share it.")


def _document_text(document: Json) -> str:
    """A line for each entry and blob. It is ASCII, so no terminal obeys it and no shell's `>` garbles it."""

    def value_text(value: object) -> str:
        if isinstance(value, list) and value:
            return "[\n" + ",\n".join(f"  {json.dumps(each)}" for each in value) + "\n ]"
        return json.dumps(value)

    names = sorted(document, key=["format", "version", "run", "entries", "blobs", *document].index)
    return "{\n" + ",\n".join(f" {json.dumps(name)}: {value_text(document[name])}" for name in names) + "\n}"


def _write(path: Path, text: str) -> None:
    """Whole or not at all, and for its owner alone, as the journal is."""
    if path.exists() and not path.is_file():  # such as /dev/stdout, which must not be replaced
        path.write_text(text)
        return
    with NamedTemporaryFile("w", dir=(path := path.resolve()).parent, prefix=".export-", delete=False) as file:
        try:
            file.write(text)
            file.flush()
            Path(file.name).replace(path)
        finally:
            Path(file.name).unlink(missing_ok=True)


async def _all_pages(paths: Paths, wanted: ops.Steps) -> answers.StepList:
    steps: dict[str, answers.Json] = {}
    while True:
        page = await read(paths, wanted)
        steps = ({} if page["reset"] else steps) | {each["id"]: each for each in page["steps"]}
        if not page["more"]:
            return {**page, "steps": sorted(steps.values(), key=lambda each: each["seq"])}
        wanted = replace(wanted, after=page["cursor"])


def _step_lines(step: Json) -> Iterator[str]:
    details, took = step["details"], step["ended_at"] is not None and step["ended_at"] - step["at"]
    yield facts(
        styled(step["id"], "cyan"),
        styled(time.strftime("%H:%M:%S", time.localtime(step["at"])), dim=True),
        styled(step["kind"], bold=True),
        one_line(step["name"] or "", 200),
        step["kind"] != "result" and step["status"] != "done" and styled(step["status"], _STATUSES[step["status"]]),
        *_remarks(step),
        took and step["kind"] != "result" and duration(max(took, 0)),
        step["usage"] and spent(step["usage"]),
        step["kind"] == "task" and step["parent"] and styled(f"from {step['parent']}", dim=True),
    )
    yield from _block("context", details.get("context"))
    if request := step["request"] or step["changes"]:
        yield from _request_lines(request)
    yield from _block("arguments", step["arguments"])
    yield from _block("changed to", details.get("arguments"))
    yield from _block(_TEXT_LABELS.get(step["kind"], "text"), step["text"])
    for call in details.get("tool_calls", ()):
        yield from _block("calls", f"{call['name']}({call['arguments']})")
    yield from _block("answer" if step["kind"] == "question" else "result", step["result"])
    yield from _attached(step)
    if step["error"]:
        yield f"  {failure(step)}"


def _remarks(step: Json) -> Iterator[str]:
    details = step["details"]
    if details.get("purpose", "answer") != "answer":
        yield f"for a {one_line(details['purpose'])}"
    if details.get("answered_by") == "middleware":
        yield "answered by middleware"
    if details.get("stop") in ("length", "refused"):
        yield styled(f"stopped: {details['stop']}", "yellow")
    if "approved" in details:
        yield styled("approved", "green") if details["approved"] else styled("denied", "red")
    if details.get("attempts", 1) != 1:
        yield f"begun {details['attempts']} times" if details["attempts"] else "not run"
    if "shown" in details:
        yield f"the model was shown {details['shown']:,} characters"
    if details.get("read") is False:
        yield styled("unread", "yellow")
    if "kept_from" in details:
        yield styled(f"kept from run {details['kept_from']}", dim=True)


def _request_lines(request: Json) -> Iterator[str]:
    if follows := request.get("follows"):
        yield styled(f"  request: as in {follows}, up to its message {request['keeps']:,}; then:", dim=True)
    else:
        yield styled(f"  request: {count(len(request['messages']), 'message')}", dim=True)
    lines = [*_block("system", request.get("system"))]
    for tool in request.get("tools", ()):
        lines += _block("offers", f"{tool['name']}: {tool['description']} {json.dumps(tool['parameters'])}")
    for name in ("max_output_tokens", "temperature", "output_schema"):
        lines += _block(name, None if request.get(name) is None else json.dumps(request[name]))
    for message in request["messages"]:
        calls = (f"{call['name']}({call['arguments']})" for call in message["tool_calls"])
        lines += _block(message["role"], "\n".join(filter(None, [message["text"], *calls])) or " ")
        lines += _attached(message)
    yield from (f"  {line}" for line in lines)


def _attached(holder: Json) -> Iterator[str]:
    return (line for each in attached(holder) for line in _block("attached", each))


def _block(label: str, text: str | None) -> Iterator[str]:
    """Each further line has a margin, so that no text can pass for a step."""
    if text:
        first, *rest = safe(text).split("\n")
        yield f"  {styled(f'{label}:', dim=True)} {first}"
        yield from (f"  | {line}" for line in rest)
