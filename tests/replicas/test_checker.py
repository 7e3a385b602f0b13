"""The benchmark's checker passes a sound history, and finds each fault that is planted in it."""

import json

import pytest

from benchmarks.replicas import checker


def event(kind, at, **fields):
    return {"kind": kind, "at": at, **fields}


def asked(at, op, value=None, *, error=None, process="a", **args):
    about = {"process": process, "op": op, "args": args}
    outcome = {"error": error, "message": "no"} if error else {"value": value}
    return [event("request", at, **about), event("answer", at + 0.1, sent_at=at, **about, **outcome)]


def submitted(at, run, role="clerk", **args):
    return asked(at, "submit", run, run=run, role=role, **{"session": run} | args)


def ended(at, run, status="completed", output=None, error=None, op="result"):
    return asked(at, op, {"status": status, "output": json.dumps(output or {}), "error": error}, run=run)


def call(kind, at, process, strand="held", session="held", **more):
    return event(kind, at, process=process, session=session, strand=strand, call="model", **more)


def turn(at, *turns):
    return call("began", at, "a", turns[-1], "chat", turns=list(turns))


def billed(times, model="free", account=None):
    return [event("billed", 5, run="any", model=model, account=account)] * times


def mailbox(*messages):
    return [event("mailbox", 90, mailbox="other", messages=list(messages))]


LEDGER = [["ann", 0], ["bo/copy", 0], ["ann", 1], ["ann/timer/0", 0]]
SOUND = [
    event("limits", 0, day=3, account=2),
    event("calm_began", 1),
    event("calm_ended", 10),
    *asked(1, "drain", True),
    # Runs
    *submitted(2, "errand"),
    event("effect", 3, name="errand", receipt="r1"),
    *ended(4, "errand", output={"errand": "r1"}),
    *asked(4, "events", ["run_accepted", "run_finished"], run="errand"),
    *submitted(2, "refund", "refunder"),
    *ended(3, "refund", "cancelled", op="cancel"),
    *asked(4, "retry", "again", run="refund"),
    *asked(5, "decide", run="again", approve=True),
    *asked(6, "decide", error="not_waiting", run="again", approve=True),
    event("effect", 6, name="refund", receipt="r2"),
    *ended(7, "again", output={"refund": "r2"}),
    *submitted(2, "denied", "refunder"),
    *asked(3, "decide", run="denied", approve=False),
    *ended(4, "denied", output={"denied": None}),
    *[each for role in ("order", "collector") for each in submitted(2, role, role) + ended(9, role)],
    *submitted(2, "gone"),
    *asked(3, "forget", session="gone"),
    *asked(4, "transcript", [], session="gone"),
    *asked(5, "submit", error="result_evicted", run="gone", role="clerk", session="gone"),
    *asked(20, "result", error="storage_unavailable", run="errand"),
    # Turns
    event("took", 1, process="a", session="chat"),
    *submitted(2, "first", session="chat", on_busy="queue"),
    *submitted(3, "second", session="chat", on_busy="queue", process="b"),
    turn(4, "first"),
    turn(5, "first", "second"),
    *ended(6, "first"),
    *ended(6, "second"),
    # Messages and firings
    *asked(2, "send", run="collector"),
    *asked(2, "note", ledger=0),
    event("refused", 20, mailbox="ledger-0", message=["cy", 0]),
    *asked(2, "cast", ledger=0, sender="ann", n=0),
    *asked(3, "call", 2, ledger=0, sender="ann", n=1),
    *[event("promised", 4, mailbox="ledger-0", message=each) for each in LEDGER],
    event("mailbox", 90, mailbox="ledger-0", messages=LEDGER),
    event("firings", 90, due=[1], fired=[[1, "tick"]]),
    *ended(91, "tick"),
    # Budgets
    *billed(3, "paid"),
    *billed(2, account="account-1"),
    *submitted(6, "day", "spender", model="fake/paid"),
    *submitted(6, "account", "spender", account="account-1"),
    *[each for run in ("day", "account") for each in ended(7, run, "failed", error="budget_exceeded")],
    # Replica a is paused from 30 to 40, and b takes its session at 35.
    *[event("fault", 30, fault=name, process="a", run="held") for name in checker.FAULTS],
    event("took", 20, process="a", session="held"),
    event("committed", 21, process="a", session="held"),
    call("began", 22, "a") | {"call": "tool"},
    call("ended", 23, "a"),
    event("paused", 30, process="a"),
    event("took", 35, process="b", session="held"),
    call("began", 36, "b"),
    event("committed", 37, process="b", session="held"),
    event("resumed", 40, process="a"),
]


def found(events):
    return {rule for rule, violations in checker.check(events).items() if violations}


@pytest.mark.parametrize(
    "more",
    [
        [],
        [call("began", 40.1, "a")],  # decided on before the pause
        [call("began", 29, "a"), call("ended", 41, "a")],
        [event("took", 50, process="a", session="held"), event("committed", 51, process="a", session="held")],
        [event("billed", 86_401, run="any", model="paid", account=None)],
    ],
)
def test_a_sound_history_passes(more):
    assert found(SOUND + more) == set()


PLANTED = {
    "lost_work": {
        "a run with no end": submitted(2, "lost"),
        "a retry with no end": asked(8, "retry", "lost", run="errand"),
        "a firing with no end": [event("firings", 90, due=[], fired=[[2, "lost"]])],
        "a failed run": submitted(2, "lost") + ended(3, "lost", "failed", error="crashed"),
        "a cancel that nobody asked for": submitted(2, "lost") + ended(3, "lost", "cancelled"),
        "a refusal by no budget": submitted(2, "lost") + ended(3, "lost", "failed", error="budget_exceeded"),
        "an ending that changes": ended(50, "errand", output={"errand": None}),
        "an unread message": [event("promised", 4, mailbox="ledger-0", message=["ann", 2])],
        "a missed firing": [event("firings", 90, due=[2], fired=[])],
    },
    "repeats": {
        "an effect": [event("effect", 50, name="errand", receipt="r3")],
        "a firing": [event("firings", 90, due=[], fired=[[1, "tick-2"]]), *ended(91, "tick-2")],
        "a message": mailbox(["ann", 0], ["ann", 0]),
        "a retry": asked(8, "retry", "third", run="refund") + ended(9, "third"),
    },
    "disorder": {
        "messages": mailbox(["ann", 1], ["bo", 0], ["ann", 0]),
        "turns that saw different pasts": [turn(8, "second", "first")],
        "a turn that is seen twice": [turn(8, "first", "second", "second")],
        "a turn that overtakes": [*submitted(1, "early", session="chat", on_busy="queue"), *ended(9, "early")],
    },
    "budgets_passed": {"the day's": billed(1, "paid"), "an account's": billed(1, account="account-1")},
    "two_writers": {
        "a commit after the takeover": [event("committed", 40.1, process="a", session="held")],
        "a commit with no lease": [event("committed", 38, process="c", session="held")],
        "a call with no lease": [call("began", 38, "c")],
        "a call long after the pause": [call("began", 40 + checker.NOTING, "a")],
        "a call that follows one that ended in the pause": [call("ended", 31, "a"), call("began", 40.1, "a")],
        "a second call after the pause": [call(kind, 40 + n / 10, "a") for n, kind in enumerate(["ended", "began"])],
        "a call while cut off": [event("took", 50, process="c", session="held"), call("began", 53, "b")],
    },
    "wrong_answers": {
        "a receipt that no effect gave": ended(9, "odd", output={"odd": "r9"}),
        "another run's receipt": ended(9, "odd", output={"errand": "r1"}),
        "a denied effect": [event("effect", 8, name="denied", receipt="r3")],
        "an actor's reply": asked(8, "call", 1, ledger=0, sender="ann", n=1),
        "a refused message that is read": [event("refused", 20, mailbox="ledger-0", message=["ann", 1])],
        "a stream that stops short": asked(8, "events", ["run_accepted"], run="errand"),
        "a forgotten turn": asked(8, "transcript", ["gone"], session="gone"),
    },
    "refusals_in_drains": {"any": asked(8, "send", error="storage_unavailable", run="collector")},
    "other_errors": {
        "a session that is elsewhere": asked(20, "send", error="session_elsewhere", run="collector"),
        "a lone decision that is refused": asked(20, "decide", error="not_waiting", run="errand", approve=True),
        "a request that hangs": [event("broken", 99, what="a never answered")],
    },
}


@pytest.mark.parametrize(("rule", "fault"), [(rule, fault) for rule in PLANTED for fault in PLANTED[rule]])
def test_a_planted_fault_breaks_its_rule_and_no_other(rule, fault):
    assert found(SOUND + PLANTED[rule][fault]) == {rule}


@pytest.mark.parametrize(
    ("field", "value"),
    [("fault", name) for name in checker.FAULTS]
    + [("op", name) for name in (*checker.OPERATIONS, "drain")]
    + [("kind", name) for name in ("firings", "mailbox", "committed", "billed", "calm_began", "limits")]
    + [("process", "b")],
)
def test_a_history_that_lacks_a_fault_or_a_kind_of_work_fails(field, value):
    assert "never_happened" in found([each for each in SOUND if each.get(field) != value])


def test_a_takeover_lasts_from_the_fault_to_another_replicas_call():
    assert checker.takeovers(checker.Events(SOUND))["kill"] == [6]
