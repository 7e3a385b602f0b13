"""What a server's error means. The vendors' envelopes differ, and compatible servers mix them, so one reader serves.

Every server has its own wording. So a rule looks for a subject and a complaint about it, in either order.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from runtime.providers._wire import Blame, Fault
from runtime.providers._wires._headers import retry_after

_LONGEST_READ = 2000  # some servers quote the whole request after their message


def _near(subject: str, complaint: str, gap: int = 40) -> str:
    """Both in one sentence."""
    between = rf"(?:(?!\. ).){{0,{gap}}}"
    return rf"(?:{subject}){between}(?:{complaint})|(?:{complaint}){between}(?:{subject})"


class _AnyOf:
    """Alternative patterns, compiled at the first error and not at every start."""

    def __init__(self, *patterns: str) -> None:
        self._pattern = "|".join(patterns)

    def search(self, text: str) -> re.Match[str] | None:
        return re.search(self._pattern, text)


# These read an error in lower case, with spaces for underscores.
_NO_MONEY = _AnyOf(
    _near(
        r"\b(balance|credits?|funds|budget(?! tokens)|(spend|spending|cost|billing) (hard )?(limit|cap))\b",
        r"insufficient|exhausted|exceed|reached|deplet|too low|not enough|\b(no|out of|used (up|all)|negative|empty)\b",
    ),
    r"insufficient (\w+ )?quota|billing (not active|error|hard limit)|credit balance|key limit exceeded",
    r"reached your specified (workspace )?api usage limits|payment required|arrear|overdue",
    r"(enable|activate) billing|billing (to be enabled|is (disabled|not enabled))|余额不足|欠费",
    _near(r"monthly (\w+ )?(limit|quota)", r"exceed|reached|exhausted"),
)
_OF_MONEY = _AnyOf(r"\b(recharge|top.up|credits?|balance|billing|payment|trial|free tier|usage limit)\b")
_PASSING_LIMIT = _AnyOf(
    r"per.(second|min)|\b[rt]p[sm]\b|rate.?limit( reached| exceeded|ed)|(try again|retry) (in|after) \d"
)
_OF_A_RATE = _AnyOf(r"\brate|too many requests|concurren|quota")
_NAMED_NO_MONEY = _AnyOf(r"insufficient quota|billing|credit balance|spend limit|usage limits")
_TOO_LONG = _AnyOf(
    r"context length exceeded|exceed context size|request too large|(prompt|input) is too long",
    r"maximum (context|prompt|model) length|exceeds? (the )?(model's )?(available |maximum )?context",
    r"input token count.{0,40}exceeds|reduce the length of the messages|exceeded model token limit",
    r"(greater|longer) than the (model's )?context length|context window exceeds",
)
_MAY_BE_TOO_LONG = _AnyOf(  # said with a 429 or a 5xx, the same words are about a rate or a timeout
    _near(
        r"\b(prompt|inputs?|context|conversation|messages|payload|request (body|size|entity))\b(?![\[.]\d)",
        r"too (long|large|big)|exceed|overflow|(longer|larger) than|(not|n't) fit",
    ),
    _near(r"\btokens\b", r"too many|more than|exceed|over the limit"),
    r"\b(input|prompt|context) (length|size|window|tokens)\b.{0,40}(should be|must be|is only|limit|maximum|at most)",
    r"token limit|超长|超过.{0,12}长度",
)
_WRONG_KEY = _AnyOf(
    _near(
        r"api.?key|\b(access|auth|bearer|security) token\b|credentials?\b",
        r"invalid|incorrect|not valid|wrong|expired|revoked|missing|not found",
        gap=30,
    ),
    r"unauthenticated|authentication (error|failed)",
)
_FILTERED = _AnyOf(
    r"content.?(filter|policy|management|moderation|exists risk)|moderation|guardrail|data.?inspection|high.risk",
    r"(prompt|input|content|message).{0,30}(flagged|blocked)|(unsafe|sensitive|inappropriate|prohibited) content",
    r"usage polic|safety (system|filter|polic|reason)|invalid prompt\b(?!:)|(bio|cyber) policy|policy violation|敏感",
)
_NO_ATTACHMENTS = _AnyOf(
    _near(
        r"\b(images?|vision|multi.?modal|pdfs?|documents?|file (inputs?|content|data|parts?))\b",
        r"(not|n't|only) (\w+ )?(support|accept|allow|enabled)|unsupported|not an?\b|no endpoints|missing data",
        gap=60,
    ),
    r"only concatenate str \(not .{0,2}list|.list. object has no attribute",  # it took a message's parts for text
)

# These read it in lower case, as it was written.
_CAP = _AnyOf(r"max_?(new_|output_?|completion_)?tokens|(output|completion) tokens|maximum tokens you requested")
_ABOVE = _AnyOf(r"too (large|high|big)|at most|exceed|maximum|range|less than|greater than|between|limit|[<>]")
_INPUT = _AnyOf(r"\b(input|prompt|messages)|context.(length|limit|size)|per.min|budget_tokens")
_NUMBER = re.compile(r"(?<![\w.-])(\d{1,3}(?:,\d{3})+|\d{3,9})(?![\w-]|\.\d)( \(exclusive)?")
_CONVERSATION = _AnyOf(  # but not the words of a validator, or the keys of an error that a gateway quotes
    r"\b(messages|contents?|roles?)\b|\b(message|input)\b(?!['\"]\s*:| should)|tool.(call|use|result)|function.call"
)
_A_PLACE_IN_THE_REQUEST = _AnyOf(r"\b(messages|input|contents|tools)(\[|\.)\d|for function|['\"](role|content)['\"]:")
_NOT_THE_CONVERSATION = _AnyOf(
    _near(
        r"\b(model|deployment)(?![a-z'])", r"not.?found|not exist|unknown|invalid model|no such|decommission", gap=60
    ),
    r"invalid.model|not a valid model|(unsupported|unknown|unrecognized).(request.)?(parameter|argument|model|value)",
    r"\btools(\[|\.\w)|support.{0,12}\btools\b|schema\b|data.residency|budget_tokens",
)
_PLAIN_WORDS = ("model", "text", "tools", "stream", "store", "include", "thinking", "reasoning", "user", "stop")
_CONVERSATION_FIELDS = ("messages", "input", "system", "instructions")

_PROSE_FIELD = re.compile(r"(message|msg|detail|error|description|title|reason|^loc)s?$", re.IGNORECASE)
_DEEPEST_READ = 8
_UNAVAILABLE = (502, 503, 504, 529)
_STATUS_OF_CODE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "bio_policy": 400,
    "content_filter": 400,
    "misalignment_policy_violation": 400,
    "data_residency_mismatch": 400,
    "validationException": 400,
    "authentication_error": 401,
    "invalid_api_key": 401,
    "permission_error": 403,
    "not_found_error": 404,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "throttlingException": 429,
}


def status_fault(status: int, body: object, headers: Mapping[str, str], wall_time: float) -> Fault:
    codes, message = _read(body)
    kind, blame = _classify(status, codes, message)
    request_id = headers.get("x-request-id") or headers.get("request-id")
    label = f"HTTP {status}, request {request_id}" if request_id else f"HTTP {status}"
    fault = Fault(kind, f"{label}: {message}" if message else label, down=status in _UNAVAILABLE, blame=blame)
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
    kind, blame = _classify(next(filter(None, statuses), 500), codes, message)
    kind = "broken_stream" if kind == "server_error" else kind
    return Fault(kind, f"error in the stream: {message or 'no details'}", blame=blame)


def names_a_parameter(refusal: str, body: Mapping[str, object]) -> bool:
    """Whether a refusal is about a parameter that was sent, and not about the conversation."""
    said = refusal[:_LONGEST_READ].lower()
    names = (name for name in body if name not in _CONVERSATION_FIELDS)
    # A name that is also a plain word counts only where it is quoted, or begins a path.
    forms = (rf"['`\"]{n}['`\".]|\b{n}(\.\w|:)|parameter: {n}\b" if n in _PLAIN_WORDS else re.escape(n) for n in names)
    return not _CONVERSATION.search(said) and any(re.search(form, said) for form in forms)


def names_attachments(refusal: str) -> bool:
    """Whether it says that the model takes no images or files. Some servers say so with a 404 or a 500."""
    return bool(_NO_ATTACHMENTS.search(refusal[:_LONGEST_READ].lower().replace("_", " ")))


def allowed_cap(refusal: str, sent: int) -> int | None:
    """The highest output cap, from a refusal of the one `sent`: 0 if it gives no figure, None if it is no such."""
    said = refusal[:_LONGEST_READ].lower()
    if not _is_about_the_cap(said):
        return None
    figures = (int(digits.replace(",", "")) - bool(exclusive) for digits, exclusive in _NUMBER.findall(said))
    return max((figure for figure in figures if 512 <= figure < sent), default=0)  # lower ones are status codes


def _is_about_the_cap(said: str) -> bool:
    return bool(_CAP.search(said) and _ABOVE.search(said) and not _INPUT.search(said))


def _classify(status: int, codes: list[str], message: str) -> tuple[str, Blame | None]:
    written = " ".join([*codes, message[:_LONGEST_READ]]).lower()
    said = written.replace("_", " ")
    # Such an error quotes the request, and a tool's name or result may speak of money or of keys.
    quotes = status in (400, 422) and _A_PLACE_IN_THE_REQUEST.search(written)
    if status == 402 or (not quotes and _is_out_of_money(status, said)):
        return "out_of_money", None
    if status in (400, 403, 422, 451) and _FILTERED.search(said):
        return "bad_request", "filter"
    if status in (401, 403) or (status in (400, 422) and not quotes and _WRONG_KEY.search(said)):
        return "bad_key", None
    if status == 413 or _TOO_LONG.search(said):
        return "context_overflow", None
    if status == 429:
        return "rate_limited", None
    if status in (408, 409) or "tool_use_failed" in codes:  # worth another try, but like any 4xx no sign of an outage
        return "bad_reply", None
    if status not in (400, 422):
        return "server_error" if status >= 500 else "bad_request", None
    if _is_about_the_cap(written) or (_NOT_THE_CONVERSATION.search(written) and not _CONVERSATION.search(written)):
        return "bad_request", None
    return ("context_overflow", None) if _MAY_BE_TOO_LONG.search(said) else ("bad_request", "messages")


def _is_out_of_money(status: int, said: str) -> bool:
    """A rate limit's message often ends by offering more credit, and a gateway's 5xx may speak of a retry budget."""
    if not (found := _NO_MONEY.search(said)):
        # In words that nobody has seen: it speaks of money, and of no other cause.
        other_causes = (_PASSING_LIMIT, _OF_A_RATE, _WRONG_KEY, _FILTERED) if status == 429 else (_WRONG_KEY, _FILTERED)
        return status in (403, 429) and bool(_OF_MONEY.search(said)) and not any(c.search(said) for c in other_causes)
    if status >= 500:
        return bool(_NAMED_NO_MONEY.search(found[0]) or re.search("balance|credit", found[0]))
    return "insufficient quota" in said or not _PASSING_LIMIT.search(said) or "balance" in found[0]


def _read(body: Any) -> tuple[list[str], str]:
    """The error's codes, the most specific first, and its message."""
    if isinstance(body, list) and body:
        body = body[0]
    if isinstance(body, dict) and isinstance(body.get("error"), dict):
        body = body["error"] or body
    if not isinstance(body, dict):
        text = str(body or "")
        return [], "an HTML page" if text.lstrip().startswith("<") else text
    details = body.get("details")
    codes = (details.get("error_code") if isinstance(details, dict) else None, body.get("code"), body.get("type"))
    message = ": ".join(dict.fromkeys(_prose(body)))
    if isinstance(parameter := body.get("param"), str) and parameter not in message:
        message += f" (parameter: {parameter})"
    if isinstance(metadata := body.get("metadata"), dict) and metadata.get("raw"):  # OpenRouter's own says nothing
        message += f": {metadata['raw']}"
    return [str(code) for code in codes if code], message


def _prose(node: object, field: str = "", depth: int = 0) -> Iterator[str]:
    """The texts that explain an error, wherever its envelope keeps them. A validator's `input` is our own request."""
    if isinstance(node, str):
        if node and _PROSE_FIELD.search(field):
            yield node
    elif field == "loc" and isinstance(node, list):
        yield ".".join(map(str, node))
    elif isinstance(node, dict | list) and depth < _DEEPEST_READ and field != "input":
        for name, each in node.items() if isinstance(node, dict) else ((field, each) for each in node):
            yield from _prose(each, name, depth + 1)
