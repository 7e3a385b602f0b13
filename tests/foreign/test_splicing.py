"""The rules of splicing, case by case."""

from contextlib import suppress
from datetime import UTC, datetime
from random import Random

import pytest

from runtime.agents import PROGRAM
from runtime.durable import Reconciled
from runtime.foreign._splicing import Difference, Splicer, UseRecord
from runtime.foreign._splicing._clock_readings import without_clock_readings
from tests.foreign.simulation import PROTOCOLS, REPLY, RESPONSES, Diverged, Habits, Killed, World

TWICE = [["work"], ["work"], []]


def killed(world, program, moves):
    with pytest.raises(Killed):
        world.run(program, moves)


@pytest.mark.parametrize("habits", [*(Habits(x, marks=x == "messages") for x in PROTOCOLS), Habits(RESPONSES, True)])
def test_the_journal_grows_linearly(habits):
    sizes = []
    for rounds in (10, 30):
        world = World(habits, {"job": [["work"]] * rounds + [[]]}, Random(0))
        killed(world, world.agent("job"), 14)
        world.run(world.agent("job"))
        sizes.append(world.size)
    assert sizes[1] < 3.3 * sizes[0]


def test_a_request_that_is_not_spliced_goes_as_it_came():
    world = World(Habits(RESPONSES, by_reference=True), {"job": [["work"]] * 3 + [[]]}, Random(0))
    killed(world, world.agent("job"), 6)
    world.run(world.agent("job"))
    assert ["previous_response_id" in each for each in world.sent] == [False, True, False, True]


def test_conversations_that_differ_by_an_order_number_are_not_mixed():
    world = World(Habits(tells_time=True), {"order 1001": TWICE, "order 1002": TWICE}, Random(0))
    killed(world, world.agent("order 1001"), 4)
    with pytest.raises(Diverged) as raised:
        world.run(world.agent("order 1002"))
    [found] = raised.value.args
    assert ("order 1001" in found.recorded, "order 1002" in found.now, found.tools) == (True, True, ("work",))
    assert len(world.sent) == 2


def test_a_conversation_that_called_no_tool_begins_again():
    world = World(Habits(), {"job": [[], []]}, Random(0))
    killed(world, world.agent("job", "id 1"), 3)
    world.run(world.agent("job", "id 2"))
    assert world.paid == {("job", 0): 2, ("job", 1): 1}


def test_a_decision_to_reuse_holds_for_any_new_id_and_for_no_other_difference():
    world = World(Habits(), {"order 1": [["work"]] * 4 + [[]], "order 2": TWICE}, Random(0))
    killed(world, world.agent("order 1", "id a"), 3)
    with pytest.raises(Diverged) as raised:
        world.run(world.agent("order 1", "id b"))
    world.exchanges.reused.add((raised.value.args[0].exchange, raised.value.args[0].name))
    with pytest.raises(Diverged):
        world.run(world.agent("order 2", "id c"))
    killed(world, world.agent("order 1", "id d"), 6)
    world.run(world.agent("order 1", "id e"))
    assert (list(world.nonces.values()), set(world.paid.values())) == ([1] * 4, {1})


def test_a_program_may_leave_out_the_tasks_that_it_knows_to_be_done():
    world = World(Habits(), dict.fromkeys("abc", TWICE), Random(0))
    killed(world, world.in_turn("ab"), 11)
    world.run(world.in_turn("bc"))
    assert set(world.effects.values()) == set(world.paid.values()) == {1}


def test_a_later_call_of_an_equal_subagent_is_new_work():
    scripts = {"job": [["ask stock"], ["work"], ["ask stock"], []], "stock": [["work"], []]}
    world = World(Habits(), scripts, Random(0))
    killed(world, world.agent("job"), 10)
    assert world.effects == {("stock", "front", 0): 1, ("job", "front", 1): 1}
    world.run(world.agent("job"))
    assert world.effects == {("stock", "front", 0): 2, ("job", "front", 1): 1}


def test_an_idempotent_call_takes_its_subagent_up():
    scripts = {"job": [["work", "ask part"], []], "part": TWICE}
    for moves in range(1, 14):
        world = World(Habits(), scripts, Random(moves), idempotent={"ask"})
        with suppress(Killed):
            world.run(world.agent("job"), moves)
        world.run(world.agent("job"))
        assert (set(world.effects.values()), list(world.paid.values())) == ({1}, [1] * 5)


class Chat:
    """One conversation on Chat Completions, step by step."""

    def __init__(self, tools=("charge", "look"), **frame):
        self.world = World(Habits(), {}, Random(0))
        self.frame = {"tools": [{"type": "function", "function": {"name": name}} for name in tools], **frame}
        self.restart()

    def restart(self, prompt="Be kind."):
        self.splicer = Splicer(self.world.exchanges, self.world.blobs, replay=False)
        self.messages = [{"role": "system", "content": prompt}, {"role": "user", "content": "go"}]
        return self

    def plan(self):
        plan = self.splicer.plan("chat", {**self.frame, "messages": list(self.messages)}, self.world.now)
        self.world.commit(getattr(plan, "entries", ()), getattr(plan, "blobs", None))
        return plan

    def call(self, name, arguments="{}", known_as=None):
        return self.answer(self.plan(), name, arguments, known_as)

    def decide(self, found, reuse):
        self.world.exchanges.apply(Reconciled(scope=PROGRAM, name=found.name, allowed=not reuse), 0)
        return self

    def say(self, text, messages):
        """The reply to a request with no tools."""
        plan = self.splicer.plan("chat", {"messages": list(messages)}, self.world.now)
        self.world.commit(plan.entries, plan.blobs)
        whole = {"choices": [{"message": {"role": "assistant", "content": text}}]}
        answered, _, blobs = self.splicer.answered(plan, whole, REPLY)
        self.world.commit([answered], blobs)
        return whole

    def answer(self, plan, name, arguments="{}", known_as=None):
        id = f"call_{len(self.world.exchanges)}"
        made = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        whole = {"choices": [{"message": {"role": "assistant", "tool_calls": [made]}}]}
        answered, called, blobs = self.splicer.answered(plan, whole, REPLY)
        self.world.commit([answered, *called], blobs)
        self.messages.append({"role": "assistant", "tool_calls": [made | {"id": known_as or id}]})
        self.messages.append({"role": "tool", "tool_call_id": known_as or id, "content": f"{name} ok"})
        return self


def results(plan):
    return [each["content"].partition(":")[0] for each in plan.body["messages"] if each["role"] == "tool"]


FORCED = {"type": "function", "function": {"name": "summary"}}


@pytest.mark.parametrize(
    ("tools", "choice", "arguments", "is_heard"),
    [
        (["look", "final_result"], "auto", '{"a": 1}', True),
        (["look", "Receipt"], "required", '{"a": 1}', True),
        (["summary"], FORCED, '{"a": 1}', True),
        (["look", "transfer_to_billing"], "auto", "{}", True),
        (["look", "transfer_to_savings"], "auto", '{"amount": 5}', False),
        (["look", "transfer_to_human"], "auto", "{}", False),
        (["look", "Bash"], "auto", "{}", False),
        (["Read", "Bash"], "required", "{}", False),
        (["look", "summary"], FORCED, "{}", False),
        (["charge"], "required", "{}", False),
    ],
)
def test_only_a_call_that_runs_no_tool_is_heard_again(tools, choice, arguments, is_heard):
    plan = Chat(tools, tool_choice=choice).call(tools[-1], arguments).restart().plan()
    assert isinstance(plan, UseRecord) == is_heard
    if not is_heard and (choice == FORCED or len(tools) == 1):
        assert "tool_choice" not in plan.body, "the model is forced to repeat the call"


def test_a_choice_that_was_forced_on_the_first_call_only_is_not_forced_again():
    chat = Chat(["look", "summary"], tool_choice=FORCED).call("summary")
    chat.frame["tool_choice"] = "auto"
    chat.plan()
    chat.frame["tool_choice"] = FORCED
    assert chat.restart().plan().body["tool_choice"] == "auto"


def test_a_count_in_the_prompt_is_no_hand_off():
    chat = Chat().restart("Step 1 of 9.").call("charge")
    chat.messages[0] = {"role": "system", "content": "Step 2 of 9."}
    chat.plan()
    assert results(chat.restart("Step 1 of 9.").plan()) == ["charge ok"]


@pytest.mark.parametrize("reuse", [True, False])
def test_a_tool_that_changed_the_prompt_runs_again_only_if_an_operator_says_so(reuse):
    chat = Chat().call("charge")
    chat.messages[0] = {"role": "system", "content": "The customer has paid."}
    chat.plan()
    found = chat.restart().plan()
    assert (found.tools, "has paid" in found.now) == (("charge",), True)
    plan = chat.decide(found, reuse).restart().plan()
    assert results(plan) == ["charge ok"] if reuse else isinstance(plan, UseRecord)
    assert ["ran charge again" in each for each in chat.world.warnings] == [True] * (not reuse)


def test_a_last_request_with_no_tools_is_no_hand_off():
    chat = Chat().call("charge")
    answer = chat.say("Charged.", chat.messages)
    assert chat.restart().plan().reply == answer


def test_a_tool_with_the_name_of_a_hand_off_is_known_by_what_followed():
    chat = Chat(["look", "transfer_to_savings"]).call("transfer_to_savings")
    chat.plan()
    assert results(chat.restart().plan()) == ["transfer_to_savings ok"]


def summarise(chat, how):
    """Replaces its history."""
    told = [{"role": "user", "content": f"Summarise {chat.messages}"}]
    if how != "transcript":
        asked = [*chat.messages, {"role": "user", "content": "Summarise."}] if how == "asked" else told
        chat.say(summary := f"A summary of what the program knew at {len(chat.world.exchanges)}.", asked)
        told = [{"role": "user", "content": summary}]
    chat.messages[1:] = told
    return chat


@pytest.mark.parametrize("how", ["asked", "quoted", "transcript"])
def test_a_summary_loses_no_splice_and_is_followed_after_a_crash(how):
    chat = summarise(Chat().call("charge").restart().call("look"), how)
    chat.answer(plan := chat.plan(), "ship").plan()
    assert results(plan) == ["charge"]
    assert results(chat.restart().plan()) == ["charge", "ship ok"]


def test_a_summary_before_the_latest_rounds_loses_no_splice():
    chat = Chat().call("charge").restart().call("look").call("ship")
    chat.messages[1:4] = [{"role": "user", "content": "So far it has looked."}]
    assert results(chat.plan()) == results(chat.restart().plan()) == ["charge", "ship ok"]


def test_an_answer_that_is_the_next_task_is_no_summary():
    def both(chat):
        chat.messages[1:] = [{"role": "user", "content": "The card has been charged."}]
        return chat

    chat = Chat().call("charge")
    chat.say("The card has been charged.", chat.messages)
    both(chat).call("look").restart().plan()
    assert results(both(chat).plan()) == ["look"]


@pytest.mark.parametrize("is_spliced", [True, False])
def test_a_task_with_notes_waits_for_an_operator(is_spliced):
    chat = Chat().call("charge")
    if is_spliced:
        chat.restart().call("look")
    chat.messages[1:] = [{"role": "user", "content": "go\nNotes: all is well"}]
    found = chat.plan() if is_spliced else chat.call("look").restart().plan()
    assert "Notes" in found.now
    assert results(chat.decide(found, reuse=True).plan()) == ["charge" if is_spliced else "look"]


def test_a_program_may_give_calls_ids_of_its_own():
    chat = Chat().call("charge", known_as="mine_1").call("look", known_as="mine_2")
    chat.plan()
    plan = chat.restart().plan()
    assert results(plan) == ["charge ok", "look ok"]
    assert not chat.world.exchanges.open_calls()


def test_a_program_that_stores_its_history_goes_on_from_the_middle():
    chat = Chat().call("charge")
    stored = list(chat.messages)
    chat.call("look").plan()
    chat.restart().messages = stored
    assert results(chat.plan()) == ["charge ok", "look ok"]


def test_a_stored_call_with_no_result_is_answered():
    chat = Chat()
    for tools in (["charge"], ["charge", "look"]):
        stored = [*chat.call(tools[-1]).messages[:-1], {"role": "user", "content": "go"}]
        chat.restart().messages = stored
        chat.splicer.abandon(plan := chat.plan())
        assert results(plan) == tools


def test_a_request_that_got_no_reply_is_spliced_again():
    chat = Chat().call("charge").restart()
    chat.splicer.abandon(first := chat.plan())
    assert chat.plan().body == first.body


def test_a_conversation_that_the_server_holds_is_not_spliced():
    world = World(Habits(RESPONSES), {"job": TWICE}, Random(0))
    body = next(world.agent("job")) | {"conversation": "conv_1"}
    world.run(iter_once(body))
    assert isinstance(Splicer(world.exchanges, world.blobs, replay=False).plan(RESPONSES, body, 0), Difference)


def iter_once(body):
    yield body


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("It is 03:15. Go.", "It is <time>. Go."),
        ("Current time: Friday, 15 January 2027 at 4:05 PM", "Current time: <time>"),
        ("Today is March 3rd, 2020.", "Today is <time>."),
        ("now=1700000000", "now=<time>"),
        ("[2027-01-15T07:58:59.123456+00:00] go", "[<time>] go"),
        ("Fri Jan 15 08:00:00 2027", "<time> 2027"),
        ("Date: 2027-01-15", "Date: <time>"),
        ("Book a table at 19:00 on 2027-02-01.", None),
        ("Set the time: 19:00", None),
        ("Refund order 1800000000, order 2027-01-15-004 and #08:00.", None),
    ],
)
def test_only_the_present_time_is_overlooked(text, left):
    now = datetime(2027, 1, 15, 8, 0, 5, tzinfo=UTC).timestamp()
    assert without_clock_readings(text, now) == (left or text)
