"""What a server's error means. The vendors' envelopes differ, and compatible servers mix them, so one reader serves."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from runtime.providers._wire import Fault
from runtime.providers._wires._headers import retry_after

_NO_MONEY = re.compile(
    r"insufficient_quota|billing_(not_active|error|hard_limit)|credit[_ ]balance|spend_limit_(exceeded|reached)"
    r"|reached your specified (workspace )?api usage limits"
)
_TOO_LONG = re.compile(
    r"context_length_exceeded|exceed_context_size|request_too_large|request too large|(prompt|input) is too long"
    r"|maximum (context|prompt|model) length|exceeds? (the )?(model's )?(available |maximum )?context"
    r"|input token count.{0,40}exceeds|reduce the length of the messages|exceeded model token limit"
    r"|(greater|longer) than the (model's )?context length|context window exceeds"
)
_UNAVAILABLE = (502, 503, 504, 529)
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "bio_policy": 400,
    "misalignment_policy_violation": 400,
    "data_residency_mismatch": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
}


def status_fault(status: int, body: object, headers: Mapping[str, str], wall_time: float) -> Fault:
    codes, message = _read(body)
    kind = _kind(status, codes, message)
    request_id = headers.get("x-request-id") or headers.get("request-id")
    label = f"HTTP {status}, request {request_id}" if request_id else f"HTTP {status}"
    fault = Fault(kind, f"{label}: {message}" if message else label, down=status in _UNAVAILABLE)
    if headers.get("x-should-retry") == "false" and kind != "rate_limited":
        fault.retry = False
    elif headers.get("x-should-retry") == "true" and kind == "bad_request" and status not in (400, 422):
        fault.retry = True
    if fault.retry:
        fault.retry_after = retry_after(headers, wall_time)
    return fault


def stream_fault(event: object) -> Fault:
    """An error that came after status 200."""
    codes, message = _read(event)
    statuses = (int(code) if re.fullmatch(r"[45]\d\d", code) else _STATUS_OF_CODE.get(code) for code in codes)
    kind = _kind(next(filter(None, statuses), 500), codes, message)
    return Fault("broken_stream" if kind == "server_error" else kind, f"error in the stream: {message or 'no details'}")


def _kind(status: int, codes: list[str], message: str) -> str:
    said = " ".join([*codes, message]).lower()
    if status == 402 or _NO_MONEY.search(said):
        return "out_of_money"
    if status in (401, 403):
        return "bad_key"
    if status == 413 or _TOO_LONG.search(said):
        return "context_overflow"
    if status == 429:
        return "rate_limited"
    if status in (408, 409) or "tool_use_failed" in codes:  # worth another try, but like any 4xx no sign of an outage
        return "bad_reply"
    return "server_error" if status >= 500 else "bad_request"


def _read(body: Any) -> tuple[list[str], str]:
    """The error's codes, the most specific first, and its message."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict):
        body = body.get("error") or body
    if not isinstance(body, dict):
        text = str(body or "")
        return [], "an HTML page" if text.lstrip().startswith("<") else text
    details = body.get("details")
    codes = (details.get("error_code") if isinstance(details, dict) else None, body.get("code"), body.get("type"))
    message = str(body.get("message") or body.get("detail") or "")
    if isinstance(parameter := body.get("param"), str) and parameter not in message:
        message += f" (parameter: {parameter})"
    if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's own says nothing
        message += f": {metadata['raw']}"
    return [str(code) for code in codes if code], message
