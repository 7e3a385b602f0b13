"""What an error is taken to mean, in whatever words it comes."""

import pickle

import pytest

from runtime.providers import MessagesRefused
from runtime.providers._wires._errors import allowed_cap, status_fault
from runtime.testing import fault
from tests.providers.canned import error, sse
from tests.providers.support import APIS, LOOKUP, Timed, ask, failure

CHAT, RESPONSES, MESSAGES = APIS

WORDINGS = {
    "context_overflow": [
        (400, "Prompt exceeds max length"),
        (400, "tokens in request more than max tokens allowed"),
        (400, "InternalError.Algo.InvalidParameter: Range of input length should be [1, 3000]"),
        (400, "You passed 3001 input tokens and requested 0 output tokens. However, the context length is only 3000"),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096, the token limit"),
        (400, "The conversation is too large for this model"),
        (400, "Too many tokens in the request"),
        (400, "input length and `max_tokens` exceed context limit: 188240 + 21333 > 200000"),
    ],
    "out_of_money": [
        (403, "API key budget limit exceeded (monthly limit)."),
        (403, "Key limit exceeded (total limit)."),
        (429, "Insufficient balance or no resource package. Please recharge."),
        (429, "Your account is suspended, please top up"),
        (403, "Your team has run out of credits"),
        (400, "Budget has been exceeded! Current cost: 10.1, Max budget: 10.0"),
        (400, "Access denied: the account is in arrears"),
        (429, "You have reached your monthly spending limit"),
    ],
    "rate_limited": [
        (429, "Rate limit reached on tokens per min. Please try again in 2s, or recharge to raise your tier."),
        (429, "Rate limit exceeded: free-models-per-day. Add 10 credits to unlock more, at no cost"),
        (429, "Too many tokens, please wait before trying again."),
        (429, "This request would exceed the rate limit of 20,000 input tokens per minute"),
        (429, "You exceeded your current quota, please check your plan and billing details. Please retry in 20s"),
        (429, "Resource has been exhausted (e.g. check quota)."),
    ],
    "bad_key": [
        (400, "API key not valid. Please pass a valid API key."),
        (400, "Incorrect API key provided"),
        (403, "The security token included in the request is expired"),
        (403, "Your key was flagged as leaked"),
        (401, "No such user"),
    ],
    "server_error": [
        (500, "context deadline exceeded"),
        (503, "retry budget exhausted"),
        (502, "no healthy upstream behind the load balancer"),
    ],
    "bad_request": [
        (400, "max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens"),
        (400, "The maximum tokens you requested exceeds the model limit of 8192"),
        (400, "Invalid 'messages[1].tool_calls[0].id': string too long. Expected a string with maximum length 40"),
        (400, "thinking.budget_tokens must not exceed max_tokens"),
        (403, "This model requires moderation. Your input was flagged for harassment"),
    ],
}


@pytest.mark.parametrize(("kind", "status", "words"), [(kind, *each) for kind in WORDINGS for each in WORDINGS[kind]])
def test_an_error_is_classed_by_what_it_says(kind, status, words):
    assert status_fault(status, {"error": {"message": words}}, {}, 0).kind == kind


@pytest.mark.parametrize(
    ("words", "allowed"),
    [
        ("max_tokens: 32000 > 8192, which is the maximum allowed number of output tokens for m-3-20240620", 8192),
        ("max_tokens is too large: 32000. This model supports at most 16,384 completion tokens.", 16384),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("a maxOutputTokens value of 32000, but the supported range is from 1 (inclusive) to 8193 (exclusive)", 8192),
        ("max_tokens is too large for m-4-0613", 0),
        ("Unsupported parameter: 'max_tokens'", None),
        ("input length and `max_tokens` exceed context limit: 8000 + 32000 > 32768", None),
    ],
)
def test_a_models_highest_cap_is_read_from_its_refusal(words, allowed):
    assert allowed_cap(f"HTTP 400, request req_9999: {words}", 32_000) == allowed


@pytest.mark.parametrize(
    ("canned", "filtered"),
    [
        (error(400, "The request was rejected because it was considered high risk", type="content_filter"), True),
        (error(400, "The response was filtered due to the prompt triggering our content management policy"), True),
        (error(403, "Your input was flagged for violence"), True),
        (sse({"error": {"code": "content_filter"}}), True),
        (error(400, "Something that nobody has seen"), False),
        (error(400, "This model could not read the text", type="invalid_request_error"), False),
        (error(422, "messages.3.content: unknown variant"), False),
        (error(400, "The model `m` does not exist"), None),
        (error(400, "Bad.", code="model_not_found"), None),
        (error(400, "temperature must be at most 2"), None),
        (error(400, "Too high.", param="top_k"), None),
        (error(400, "Invalid schema for function 'lookup'"), None),
        (error(400, "m does not support tools"), None),
        (error(404, "Nothing here"), None),
    ],
)
async def test_a_refusal_says_whether_the_messages_may_have_caused_it(start, server, canned, filtered):
    providers = await start(p=server.provider(CHAT, canned, models={"m": {"extra_body": {"top_k": 1}}}))
    refusal = await failure(providers.complete("p/m", ask(temperature=7, tools=(LOOKUP,))))
    assert (refusal.kind, getattr(refusal, "filtered", None), len(server.bodies)) == ("bad_request", filtered, 1)
    assert isinstance(refusal, MessagesRefused) == (filtered is not None)


async def test_a_refusal_says_whether_so_long_a_request_has_worked_on_that_model(start):
    providers = await start(p={"wire": Timed("ok", *[fault("bad_messages")] * 3)})
    await providers.complete("p/m", ask("x" * 900))
    asked = [("p/m", 900), ("p/m", 990), ("p/other", 9)]
    refusals = [await failure(providers.complete(model, ask("x" * length))) for model, length in asked]
    assert [(each.model, each.longest) for each in refusals] == [("p/m", False), ("p/m", True), ("p/other", True)]
    assert vars(pickle.loads(pickle.dumps(refusals[1]))) == vars(refusals[1])


async def test_the_last_fallbacks_refusal_of_the_messages_is_told_too(start):
    providers = await start(p={"wire": Timed(fault("out_of_money"))}, spare={"wire": Timed(fault("content_filter"))})
    refusal = await failure(providers.complete(["p", "spare"], ask()))
    assert (refusal.kind, refusal.model, refusal.filtered) == ("bad_request", "spare", True)
