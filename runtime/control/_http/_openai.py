"""OpenAI's Chat Completions protocol, in which a model is a role or a team.

That protocol cannot take text back, and a model's stream can still fail, be retried or be suppressed. So the only
text that is sent is the run's journalled answer; until then a stream carries comments.
"""

from __future__ import annotations

import re
import time
import uuid
from contextlib import suppress
from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, Field

from runtime._settings import suggest
from runtime.control._http import _wire
from runtime.control.answers import Json, Model, Result
from runtime.control.operations import Cancel, Models, Operations, Submit, Upload, Wait
from runtime.control.remedies import approval_command, remedies
from runtime.errors import BeamtreeError, UsageError

_UNFINISHED = ("running", "waiting")
_DATA_URL = re.compile(r"data:([^,]{0,200});base64,")


class _Part(BaseModel):
    """One part of a message's content: text, an image or a file."""

    type: str
    text: str = ""
    image_url: dict[str, str | None] | str = ""
    file: dict[str, str | None] = {}

    def upload(self) -> Upload:
        """Nothing is fetched: a caller could otherwise have this machine read any address."""
        if self.type not in ("image_url", "file"):
            raise UsageError("bad_request", f"messages: {self.type!r:.40} is not supported; send text, images or PDFs")
        image = self.image_url if isinstance(self.image_url, str) else self.image_url.get("url")
        source, name = (self.file.get("file_data") if self.type == "file" else image) or "", self.file.get("filename")
        if found := _DATA_URL.match(source):
            return {"data": source[found.end() :], "media_type": found[1], "name": name or ""}
        if self.type == "file" and source and ":" not in source:
            return {"data": source, "media_type": "application/pdf", "name": name or ""}
        why = "messages: addresses and file ids are not fetched; send the bytes, as data:MEDIA_TYPE;base64,DATA"
        raise UsageError("bad_request", why)


class _Message(BaseModel):
    """One message of a chat completion's request."""

    role: Literal["system", "developer", "user", "assistant"]
    content: list[_Part] | str | None = None

    @property
    def text(self) -> str:
        if self.content is None and self.role != "assistant":
            raise UsageError("bad_request", f"messages: a {self.role} message has no content; give it text")
        if not isinstance(self.content, list):
            return self.content or ""
        if self.role != "user" and any(part.type != "text" for part in self.content):
            raise UsageError("bad_request", f"messages: the {self.role}'s hold only text; put images in the user's")
        return "\n".join(part.text for part in self.content if part.type == "text")

    @property
    def uploads(self) -> list[Upload]:
        return [part.upload() for part in self.content if part.type != "text"] if isinstance(self.content, list) else []


class _ChatRequest(BaseModel):
    """The body of a chat completion. Other fields, such as temperature, are the role's to decide, and are ignored."""

    model: str
    messages: list[_Message] = Field(fail_fast=True)
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    n: int | None = None
    tools: list[Any] | None = None
    functions: list[Any] | None = None
    response_format: dict[str, Any] | None = None
    account: str | None = None
    limits: dict[str, Any] | None = None

    def check_supported(self) -> None:
        if self.tools or self.functions:
            raise UsageError("bad_request", "tools: a role calls its own tools; give them to it in the config")
        if self.n not in (None, 1):
            raise UsageError("bad_request", "n: a run has one answer; leave n out")
        if self.response_format and self.response_format.get("type") != "text":
            raise UsageError("bad_request", "response_format: only text is supported; leave it out")

    def as_run(self, model: Model) -> Submit:
        turns = [(m.role, m.text, m.uploads) for m in self.messages if m.role == "user" or m.role == "assistant"]
        if not turns or turns[-1][0] != "user":
            raise UsageError("bad_request", "messages: the last one must be the user's, since it is the task")
        return Submit(
            task=turns[-1][1],
            role=model["name"] if model["kind"] == "role" else None,
            team=model["name"] if model["kind"] == "team" else None,
            account=self.account,
            limits=self.limits,
            id=f"chatcmpl-{uuid.uuid4().hex}",
            history=[turn for turn in turns[:-1] if turn[1] or turn[0] == "user"],
            attachments=turns[-1][2],
            instructions="\n\n".join(m.text for m in self.messages if m.role in ("system", "developer")),
        )


class OpenAI:
    """The handlers of the routes under /v1, on which each role and team is a model."""

    def __init__(self, operations: Operations) -> None:
        self._operations = operations
        self._started = int(time.time())

    async def models(self, _: web.Request) -> web.Response:
        return _wire.json_response(
            {"object": "list", "data": [self._model_object(*m) for m in (await self._named()).items()]}
        )

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        return _wire.json_response(self._model_object(name, await self._find(name)))

    async def complete(self, request: web.Request) -> web.StreamResponse:
        chat = _wire.parse(_ChatRequest, await _wire.read_body(request))
        chat.check_supported()
        run = chat.as_run(await self._find(chat.model))
        try:
            accepted = await self._operations.perform(run)
            head = {"id": accepted["id"], "created": int(time.time()), "model": chat.model}
            return await (self._stream(request, chat, head) if chat.stream else self._whole(head))
        except BaseException:
            # The caller hung up or was refused. Nobody can fetch this answer any more, so stop paying for it.
            with suppress(BeamtreeError):
                await self._operations.perform(Cancel(str(run.id)))
            raise

    async def _whole(self, head: Json) -> web.Response:
        try:
            result = _completed(await self._operations.perform(Wait(head["id"])))
        except BeamtreeError as error:
            response = _wire.json_response(openai_failure(error, 502), 502)
            response.headers["X-Should-Retry"] = "false"  # or the official clients would repeat the run's side effects
            return response
        message = {"role": "assistant", "content": result["output"] or ""}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        whole = {**head, "object": "chat.completion", "choices": [choice], "usage": _usage(result)}
        return _wire.json_response(whole | _warnings(result))

    async def _stream(self, request: web.Request, chat: _ChatRequest, head: Json) -> web.StreamResponse:
        head = {**head, "object": "chat.completion.chunk"}
        stream = await _wire.EventStream.open(request)
        await stream.send(_delta(head, {"role": "assistant", "content": ""}))
        try:
            result = await stream.keeping_alive(self._wait_with_comments(head["id"], stream))
        except BeamtreeError as error:
            await stream.send(_wire.encode(openai_failure(error, 502)))
            return stream.response
        await stream.send(_delta(head, {"content": result["output"] or ""}))
        await stream.send(_delta(head | _warnings(result), {}, "stop"))
        if (chat.stream_options or {}).get("include_usage"):
            await stream.send(_wire.encode({**head, "choices": [], "usage": _usage(result)}))
        await stream.send(b"[DONE]")
        return stream.response

    async def _wait_with_comments(self, run: str, stream: _wire.EventStream) -> Result:
        """Comments give the commands that move on a run which waits for a person."""
        while (result := await self._operations.perform(Wait(run, _wire.KEEP_ALIVE)))["status"] in _UNFINISHED:
            for call in result["approvals"]:
                await stream.comment(f"To approve {call['name']}: {approval_command(run, call['id'])}")
            if unread := len(result["unread"]):
                await stream.comment(f"Unread messages, which may withdraw that: {unread}; `beamtree show` has them")
            for waiting in result["waiting_for"]:
                await stream.comment(f"{waiting['kind']}: {waiting['message']}")
                for when, command in remedies(run, waiting):
                    await stream.comment(f"{when}: {command}")
        return _completed(result)

    async def _named(self) -> dict[str, Model]:
        """Each model under its own name, except that a team with a role's name is `team/NAME`."""
        models = (await self._operations.perform(Models()))["models"]
        roles = {m["name"]: m for m in models if m["kind"] == "role"}
        return roles | {("team/" * (m["name"] in roles)) + m["name"]: m for m in models if m["kind"] == "team"}

    async def _find(self, name: str) -> Model:
        named = await self._named()
        if name not in named:
            raise UsageError("unknown_model", f"no role or team is named {name[:80]!r}; {suggest(name[:80], named)}")
        return named[name]

    def _model_object(self, name: str, model: Model) -> Json:
        card = {"id": name, "object": "model", "created": self._started, "owned_by": "beamtree"}
        return {**card, "kind": model["kind"], "description": model["description"]}


def openai_failure(error: BeamtreeError, status: int) -> Json:
    kind = "rate_limit_error" if status == 429 else "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": error.message, "type": kind, "param": None, "code": error.kind}}


def _completed(result: Result) -> Result:
    if result["status"] != "completed":
        error = result["error"] or {"kind": result["status"], "message": f"it is {result['status']}"}
        raise BeamtreeError(error["kind"], f"run {result['id']} did not complete: {error['message']}")
    return result


def _delta(head: Json, delta: Json, finish_reason: str | None = None) -> bytes:
    return _wire.encode({**head, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def _warnings(result: Result) -> Json:
    return {"warnings": result["warnings"]} if result["warnings"] else {}


def _usage(result: Result) -> Json:
    prompt, completion = result["usage"]["input_tokens"], result["usage"]["output_tokens"]
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
