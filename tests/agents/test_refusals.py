"""A conversation goes on after a server has refused its history."""

import pytest

from runtime import Role, Runtime
from runtime.providers import estimate_tokens
from runtime.testing import ScriptedModel, fault, tool_call
from tests.support.agents import assert_valid, results_in

LEFT_OUT = "[left out, because the model's server refused it]"


def text_of(request):
    return "\n".join(
        each.text + "".join(call.name + call.arguments for call in each.tool_calls) for each in request.messages
    )


class Desk:
    """Pays the order that each task names. Its server refuses what `refuses` says, in the way that `kind` says."""

    def __init__(self, kind="content_filter"):
        self.paid, self.taken = [], []
        self.refuses = lambda request: False
        self.kind = kind
        self.model = ScriptedModel(self.respond)

    async def pay(self, order: str):
        self.paid.append(order)
        return f"receipt-{order[-1]}"

    def respond(self, request):
        if self.refuses(request):
            return fault(self.kind)
        self.taken.append(request)
        if request.system.startswith("Summarise"):
            return "Orders were dealt with."
        last = request.messages[-1]
        if last.text.startswith("task-"):
            return tool_call("pay", order=f"order-{last.text[-1]}")
        return f"answer-{len(self.paid)}"

    def runtime(self, **options):
        return Runtime(model=self.model, roles={"desk": Role(tools=[self.pay])}, **options)


WORDS = [f"{word}-{turn}" for turn in (1, 2) for word in ("task", "order", "receipt", "answer")]
NAMES = ["the user's words", "the arguments of pay", "the result of pay", "the assistant's words"]


@pytest.mark.parametrize("number", range(8), ids=WORDS)
async def test_a_conversation_survives_the_refusal_of_each_message_and_loses_only_that(number, tmp_path):
    desk = Desk()
    async with desk.runtime(state_dir=tmp_path) as rt:
        for task in ("task-1", "task-2"):
            await rt.ask("desk", task, session="s")
        desk.refuses = lambda request: WORDS[number] in text_of(request)
        result = await rt.run("hello", role="desk", session="s")
    what = f"{NAMES[number % 4]} (message {number + 1})"
    assert (result.status, result.output) == ("completed", "answer-2")
    assert result.warnings == (f"left out of what desk/0 sends: {what} (scripted: a scripted content_filter)",)
    sent = text_of(desk.taken[-1])
    assert [word for word in WORDS if word not in sent] == [WORDS[number]]
    assert (sent.count("pay(...") + sent.count("pay{"), sent.count(LEFT_OUT)) == (2, 1)

    desk.model.requests.clear()
    async with desk.runtime(state_dir=tmp_path) as rt:
        later = await rt.run("hello again", role="desk", session="s")
    assert (later.status, later.warnings, len(desk.model.requests)) == ("completed", (), 1)
    assert desk.paid == ["order-1", "order-2"]
    assert_valid(desk.taken)


async def test_a_refused_result_does_not_fail_the_run_that_fetched_it():
    desk = Desk()
    desk.refuses = lambda request: "receipt-1" in text_of(request)
    async with desk.runtime() as rt:
        result = await rt.run("task-1", role="desk")
    assert (result.output, desk.paid, results_in(desk.taken[-1])) == ("answer-1", ["order-1"], [LEFT_OUT])
    assert result.usage.input_tokens > 0
    assert "the result of pay (message 3)" in result.warnings[0]


async def test_several_refused_messages_are_all_found():
    desk = Desk()
    async with desk.runtime() as rt:
        for turn in range(1, 6):
            await rt.ask("desk", f"task-{turn}", session="s")
        desk.refuses = lambda request: any(word in text_of(request) for word in ("task-1", "receipt-4"))
        await rt.ask("desk", "hello", session="s")
    assert [each.text for each in desk.taken[-1].messages].count(LEFT_OUT) == 2


async def test_calls_in_a_form_that_the_server_refuses_are_told_as_text():
    desk = Desk("bad_messages")
    async with desk.runtime() as rt:
        await rt.ask("desk", "long " * 500)  # so that length is not in question
        await rt.ask("desk", "task-1", session="s")
        desk.refuses = lambda request: bool(results_in(request))
        result = await rt.run("hello", role="desk", session="s")
    assert [each.text for each in desk.taken[-1].messages] == [
        "task-1", 'I called pay({"order":"order-1"}).', "pay returned: receipt-1", "answer-1", "hello",
    ]  # fmt: skip
    assert "the form of the call of pay (message 2), which is told as text" in result.warnings[0]


async def test_a_refused_task_fails_after_two_more_requests_and_costs_the_session_nothing():
    desk = Desk()
    desk.refuses = lambda request: "rude" in text_of(request)
    async with desk.runtime() as rt:
        await rt.ask("desk", "task-1", session="s")
        desk.model.requests.clear()
        refused = await rt.run("rude", role="desk", session="s")
        assert (refused.error.kind, refused.warnings, len(desk.model.requests)) == ("bad_request", (), 3)
        await rt.ask("desk", "sorry", session="s")
    assert [each.text for each in desk.taken[-1].messages] == ["task-1", "", "receipt-1", "answer-1", "sorry"]


async def test_an_unexplained_refusal_of_the_longest_history_yet_earns_one_compaction():
    desk = Desk("bad_messages")
    async with desk.runtime() as rt:
        for turn in range(1, 5):
            await rt.ask("desk", f"task-{turn}", session="s")
        longest = max(map(estimate_tokens, desk.taken))
        desk.refuses = lambda request: estimate_tokens(request) > longest
        result = await rt.run("hello", role="desk", session="s")
    assert sum(each.system.startswith("Summarise") for each in desk.taken) == 1
    assert desk.taken[-1].messages[0].text.endswith("Orders were dealt with.\nCalls of pay already made: 4.")
    assert result.warnings == ("16 messages of desk/0 were summarised (scripted: a scripted bad_messages)",)


async def test_a_refused_summary_gives_way_to_the_search():
    desk = Desk("bad_messages")
    async with desk.runtime() as rt:
        await rt.ask("desk", "task-1", session="s")
        desk.refuses = lambda request: request.system.startswith("Summarise") or "answer-1" in text_of(request)
        result = await rt.run("hello", role="desk", session="s")
    assert "the assistant's words (message 4)" in result.warnings[0]


async def test_a_refused_message_does_not_take_those_that_were_read_with_it():
    async def wait():
        for text in ("first", "rude", "last"):
            await run.steer(text)

    def respond(request):
        if "rude" in text_of(request):
            return fault("content_filter")
        return request.messages[-1].text if results_in(request) else tool_call("wait")

    async with Runtime(model=ScriptedModel(respond), roles={"w": Role(tools=[wait])}) as rt:
        run = await rt.submit("go", role="w")
        assert (await run.result()).output.split("\n\n") == ["first", LEFT_OUT, "last"]


async def test_a_limit_on_the_number_of_messages_is_met_by_compaction():
    desk = Desk("bad_messages")
    async with desk.runtime() as rt:
        await rt.ask("desk", "long " * 500)  # so that length is not in question
        desk.refuses = lambda request: len(request.messages) > 8
        for turn in range(1, 7):
            assert await rt.ask("desk", f"task-{turn}", session="s") == f"answer-{turn}"
    assert desk.paid == [f"order-{turn}" for turn in range(1, 7)]


async def test_a_refusal_that_does_not_come_again_costs_the_history_nothing():
    desk, refusals = Desk(), iter([True])
    async with desk.runtime() as rt:
        await rt.ask("desk", "task-1", session="s")
        desk.refuses = lambda request: next(refusals, False)
        result = await rt.run("hello", role="desk", session="s")
    assert (result.output, result.warnings) == ("answer-1", ())
    assert [each.text for each in desk.taken[-1].messages] == ["task-1", "", "receipt-1", "answer-1", "hello"]
