from types import SimpleNamespace

from runtime.testing import ScriptedModel
from tests.support.agents import results_in
from tests.support.waiting import until


def around(*, streams=False, **hooks):
    """A middleware from functions of `ctx`, the request or call, and `next`."""
    return SimpleNamespace(streams=streams, **hooks)


def clerk(call):
    """A model that makes the call, and then says what came of it."""
    return ScriptedModel(lambda request: results_in(request)[-1] if results_in(request) else call)


async def asked(run):
    async def approvals():
        report = await run.report()
        assert not report.finished, report
        return report.approvals

    return await until(approvals)


def with_text(message, text):
    return message.model_copy(update={"text": text})


async def redact(ctx, request, next):
    messages = [with_text(each, each.text.replace("SECRET", "[x]")) for each in request.messages]
    return await next(request.model_copy(update={"messages": messages}))
