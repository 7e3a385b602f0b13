import asyncio
from types import SimpleNamespace

from runtime.testing import ScriptedModel
from tests.support.agents import results_in


def around(*, streams=False, **hooks):
    """A middleware from functions of `ctx`, the request or call, and `next`."""
    return SimpleNamespace(streams=streams, **hooks)


def clerk(call):
    """A model that makes the call, and then says what came of it."""
    return ScriptedModel(lambda request: results_in(request)[-1] if results_in(request) else call)


async def asked(run):
    while not (report := await run.report()).approvals:
        assert not report.finished, report
        await asyncio.sleep(0.01)
    return report.approvals


def with_text(message, text):
    return message.model_copy(update={"text": text})


async def redact(ctx, request, next):
    messages = [with_text(each, each.text.replace("SECRET", "[x]")) for each in request.messages]
    return await next(request.model_copy(update={"messages": messages}))
