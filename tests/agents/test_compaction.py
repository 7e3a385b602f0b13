import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import ProviderSettings, Role, Runtime, Team
from runtime.agents._conversation import Conversation, Turn, messages_in
from runtime.agents._summaries import split
from runtime.model import Message, Reply, Usage
from runtime.providers import estimate_tokens
from runtime.testing import ScriptedModel, fault, tool_call
from tests.support.agents import assert_valid

WINDOW = 2000


class Reader:
    """Reads twenty pages, which together far exceed its window."""

    def __init__(self):
        self.pages = 0
        self.overflows = 0
        self.model = ScriptedModel(self.respond)

    async def read(self):
        self.pages += 1
        return f"page {self.pages} " + "text " * 150

    def respond(self, request):
        if estimate_tokens(request) > WINDOW:
            self.overflows += 1
            return fault("context_overflow")
        if request.system.startswith("Summarise"):
            return f"SUMMARY up to {self.pages}"
        return tool_call("read") if self.pages < 20 else "finished"

    def runtime(self, **model):
        provider = ProviderSettings(wire=self.model, models={"m": model})
        return Runtime(model="p/m", providers={"p": provider}, roles={"w": Role(tools=[self.read])})


@pytest.mark.parametrize("window_known", [True, False])
async def test_older_turns_give_way_to_a_summary(window_known):
    reader = Reader()
    async with reader.runtime(**({"context_window": WINDOW} if window_known else {})) as rt:
        assert await rt.ask("w", "read it all", session="s") == "finished"
        last = reader.model.requests[-1]
        assert await rt.ask("w", "and now?", session="s") == "finished"
    assert_valid(reader.model.requests)
    assert (reader.overflows == 0) == window_known
    assert "SUMMARY" in last.messages[0].text
    assert last.messages[2].text == "read it all"
    assert last.messages[-1].text.startswith("page 20")
    assert "SUMMARY" in reader.model.requests[-1].messages[0].text


async def test_a_task_that_is_too_long_by_itself_fails_at_once():
    reader = Reader()
    async with reader.runtime() as rt:
        assert (await rt.run("word " * 5000, role="w")).error.kind == "context_overflow"
    assert len(reader.model.requests) == 1


async def test_attempts_are_bounded_when_nothing_helps():
    def respond(request):
        if request.system.startswith("Summarise"):
            return "summary"
        return tool_call("x") if len(request.messages) == 1 else fault("context_overflow")

    model = ScriptedModel(respond)
    async with Runtime(model=model) as rt:
        assert (await rt.run("go", role="writer")).error.kind == "context_overflow"
    assert len(model.requests) == 6


@given(st.lists(st.sampled_from(["a", "word", " ", "\n", "\n\n", "\n\n## "])).map("".join), st.integers(1, 40))
def test_pieces_make_up_the_whole_text_and_each_fits(text, size):
    pieces = list(split(text, size))
    assert "".join(pieces) == text
    assert max(map(len, pieces)) <= size
    assert all(2 * len(piece) > size for piece in pieces[:-1])


def test_a_piece_ends_where_a_result_does():
    assert list(split("## a\n\none two\n\n## b\n\nthree", 22)) == ["## a\n\none two", "\n\n## b\n\nthree"]


def forgetful(summary):
    """Overflows at its third turn."""

    def respond(request):
        if request.system.startswith("Summarise"):
            return summary
        return (
            fault("context_overflow") if len(request.messages) > 4 and "SUM" not in request.messages[0].text else "ok"
        )

    return ScriptedModel(respond)


@pytest.mark.parametrize(("text", "stop"), [("I cannot help.", "refused"), ("half a", "length"), ("", "end")])
async def test_a_summary_that_is_not_whole_replaces_nothing(text, stop):
    model = forgetful(Reply(message=Message(role="assistant", text=text), stop=stop, usage=Usage(), model="m"))
    async with Runtime(model=model) as rt:
        results = [await rt.run(task, role="writer", session="s") for task in ("my code is 4711", "b", "c", "d")]
    assert [result.error and result.error.kind for result in results] == [None, None, *["context_overflow"] * 2]
    assert model.requests[-1].messages[0].text == "my code is 4711"


async def test_a_teams_session_keeps_the_summary_that_a_member_made():
    model, team = forgetful("SUM"), Team(roles=["writer", "critic"])
    async with Runtime(model=model) as rt:
        for task in "abc":
            await rt.run(task, team=team, session="s")
        model.requests.clear()
        await rt.run("d", team=team, session="s")
    assert ["SUM" in request.messages[0].text for request in model.requests] == [True, True]


def test_a_run_that_resumes_finds_the_summary_of_the_turns_that_it_began_with():
    conversation = Conversation({})
    conversation.add(Turn(brief=(Message(role="user", text="my code is 4711"),)), most=9)
    conversation.add(Turn(brief=(Message(role="user", text="SUM: 4711"),), sums_up=1), most=9)
    assert [message.text for message in messages_in(conversation.turns(1), "w", 1)] == ["SUM: 4711"]
    assert conversation.turns(0) == ()


async def compacted_under_messages(messages, pages, at_once=1):
    """The requests of an agent that reads long pages, and gets some of the messages after each of the first."""
    read = []

    async def page():
        for message in messages[len(read) * at_once :][:at_once]:
            await run.steer(message)
        read.append(1)
        return f"page {len(read)} " + "text " * 150

    def respond(request):
        if request.system.startswith("Summarise"):
            return "OF MESSAGES" if "these messages" in request.system else "OF WORK"
        return tool_call("page") if len(read) < pages else "done"

    model = ScriptedModel(respond)
    provider = ProviderSettings(wire=model, models={"m": {"context_window": 2000}})
    async with Runtime(model="p/m", providers={"p": provider}, roles={"w": Role(tools=[page])}) as rt:
        run = await rt.submit("close them all", role="w")
        assert (await run.result()).output == "done"
    assert_valid(model.requests)
    assert max(map(estimate_tokens, model.requests)) <= 2000
    return [each.text for each in model.requests[-1].messages if each.role == "user"]


async def test_messages_outlast_compaction_word_for_word_and_after_the_task():
    summary, *said = await compacted_under_messages(["close none", "count them"], pages=20)
    assert summary.endswith("OF WORK")
    assert said == ["close them all", "close none", "count them"]


@pytest.mark.parametrize("at_once", [1, 12])
async def test_messages_that_fill_the_window_by_themselves_are_summarised_in_their_place(at_once):
    messages = [f"message {number} " + "word " * 150 for number in range(12)]
    *_, after_task = "\n\n".join(await compacted_under_messages(messages, 12, at_once)).partition("close them all\n\n")
    heading, summary, *said = after_task.split("\n\n")
    assert (heading, summary) == ("A summary of the messages that followed the task:", "OF MESSAGES")
    assert said == messages[-len(said) :]


async def test_after_a_compaction_open_todos_are_shown_again_and_reading_again_is_progress():
    async def page(number: int):
        return f"page {number} " + "text " * (1500 if number == 9 else 10)

    todos = [{"content": "look", "status": "completed"}, "write it up"]
    pages = [tool_call("page", number=number) for number in range(10)]
    script = iter([tool_call("write_todos", todos=todos), *pages, *pages[:9], "done"])
    model = ScriptedModel(lambda request: "SUM" if request.system.startswith("Summarise") else next(script))
    provider = ProviderSettings(wire=model, models={"m": {"context_window": 5000}})
    async with Runtime(model="p/m", providers={"p": provider}, roles={"coordinator": Role(tools=[page])}) as rt:
        assert await rt.ask("coordinator", "t") == "done"
    assert model.requests[-1].messages[0].text.endswith("things to do:\n2. [pending] write it up")
