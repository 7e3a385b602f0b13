import pytest

from runtime import ProviderSettings, Role, Runtime
from runtime.agents._compaction import clipped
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


def test_clipping_takes_from_the_longest_parts_only():
    assert clipped(["short", "a" * 100 + "z" * 100], 25) == "short\n" + "a" * 10 + " [...] " + "z" * 10
    assert clipped(["ab", "cdef"], 6) == "ab\ncdef"
