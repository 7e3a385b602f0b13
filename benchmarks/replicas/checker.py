"""Judges a history. It does no I/O, and knows nothing of the runtime. Each rule yields its violations, as sentences.

An event has a `kind`, and its time as `at`:

    request    process, op, args                 A client asked a replica
    answer     the same, sent_at, and value or error
    promised   mailbox, message                  A client was told that [sender, n] is sent, or will be
    refused    the same                          Its only attempt was refused
    mailbox    mailbox, messages                 All that a workflow or a durable actor had read by the end
    began      process, session, strand, call    A tool or a step began, or the model got a request, with its `turns`
    ended      the same                          A strand is a line of calls, each of which waits for the one before
    effect     name, receipt
    billed     run, model, account               The model answered a request
    firings    due, fired                        The seconds when the schedule was due; [second, run] of each run
    took       process, session                  From the database: a replica took a session's lease
    committed  process, session                  From the database: it committed a step or a result in that session
    fault      fault, process, run               It struck that process, in the middle of that run
    paused, resumed   process
    calm_began, calm_ended                       Between them, the only faults are drains
    limits     day, account                      In calls of the model "paid"; in calls by an account named account-*
    broken     what                              The benchmark saw something go wrong by itself
"""

import json
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from itertools import dropwhile

FAULTS = ("drain", "kill", "short_pause", "long_pause", "link_down", "answers_dropped", "database")
OPERATIONS = ("submit", "result", "events", "decide", "cancel", "retry", "send", "call", "cast", "note", "forget")
TAKEOVERS = ("drain", "kill", "long_pause", "link_down", "answers_dropped")
NOTING = 2.0
"""A call shows in the history within so many seconds of the runtime's decision to make it, pauses apart."""


class Events:
    def __init__(self, events):
        self._by_kind = defaultdict(list)
        for event in sorted(events, key=lambda event: event["at"]):
            self._by_kind[event["kind"]].append(event)

    def __getitem__(self, kind):
        return self._by_kind[kind]

    def requests(self, op):
        return [each for each in self["request"] if each["op"] == op]

    def answers(self, *ops):
        """Those that are no error."""
        return [each for each in self["answer"] if each["op"] in ops and "value" in each]

    def endings(self):
        """All that clients were told of each run's end."""
        return _grouped((each["args"]["run"], each["value"]) for each in self.answers("result", "cancel"))

    def receipts(self):
        """(run, effect, receipt) as the runs' answers have them. None is for a denial or an unknown outcome."""
        outputs = ((run, json.loads(told[0]["output"] or "{}")) for run, told in self.endings().items())
        return [(run, *each) for run, output in outputs if isinstance(output, dict) for each in output.items()]

    def messages_read(self):
        return {(each["mailbox"], *message) for each in self["mailbox"] for message in each["messages"]}

    def forgotten(self):
        """Each of these sessions has one run, of the same name."""
        return {each["args"]["session"] for each in self.requests("forget")}


def check(events):
    """The violations of each rule, by its name."""
    history = Events(events)
    return {rule.__name__: list(rule(history)) for rule in RULES}


def lost_work(history):
    """Each accepted run has one ending, the one that was asked for, and each promised message is read."""
    endings, forgotten = history.endings(), history.forgotten()
    cancelled = {each["args"]["run"] for each in history.requests("cancel")}
    spenders = {each["args"]["run"] for each in history.requests("submit") if each["args"]["role"] == "spender"}
    accepted = [each["value"] for each in history.answers("submit", "retry")]
    accepted += [run for each in history["firings"] for _, run in each["fired"]]
    for run in sorted(set(accepted) - forgotten):
        if not (told := endings[run]):
            yield f"run {run} was accepted, and no client heard of its end"
        elif any(each != told[0] for each in told):
            yield f"run {run} has several endings: {told}"
        elif not (
            told[0]["status"] == "completed"
            or (told[0]["status"] == "cancelled" and run in cancelled)
            or (told[0]["error"] == "budget_exceeded" and run in spenders)
        ):
            yield f"run {run} ended as {told[0]}"
    read = history.messages_read()
    for each in history["promised"]:
        if (each["mailbox"], *each["message"]) not in read:
            yield f"{each['mailbox']} never read {each['message']}"
    for each in history["firings"]:
        for second in sorted(set(each["due"]) - {second for second, _ in each["fired"]}):
            yield f"the schedule did not fire at {second}"


def repeats(history):
    """No effect, firing, message or retry happens twice."""
    happened = [f"effect {each['name']}" for each in history["effect"]]
    happened += [f"the firing at {second}" for each in history["firings"] for second, _ in each["fired"]]
    happened += [f"{each['mailbox']}'s message {x}" for each in history["mailbox"] for x in each["messages"]]
    retries = {(each["args"]["run"], each["value"]) for each in history.answers("retry")}
    happened += [f"the retry of {run}" for run, _ in retries]
    for what, times in Counter(happened).items():
        if times > 1:
            yield f"{what} happened {times} times"


def disorder(history):
    """Each sender's messages are read in order. Turns see the same past, with all that was accepted before them."""
    for each in history["mailbox"]:
        for sender, numbers in _grouped(each["messages"]).items():
            if numbers != sorted(numbers):
                yield f"{each['mailbox']} read the messages of {sender} in the order {numbers}"
    sent_at, accepted = {}, defaultdict(dict)
    for each in history.requests("submit"):
        if each["args"].get("on_busy") == "queue":
            sent_at.setdefault(each["args"]["run"], each["at"])
    for each in history.answers("submit"):
        accepted[each["args"]["session"]].setdefault(each["value"], each["at"])
    calls = (each for each in history["began"] if each["call"] == "model" and each["strand"] in sent_at)
    for session, seen in _grouped((each["session"], each["turns"]) for each in calls).items():
        longest = max(seen, key=len)
        for turns in seen:
            earlier = {run for run, at in accepted[session].items() if at < sent_at[turns[-1]]}
            if turns != longest[: len(turns)] or len(set(turns)) < len(turns):
                yield f"turn {turns[-1]} saw {turns}, and another saw {longest}"
            elif missed := earlier - set(turns):
                yield f"turn {turns[-1]} did not wait for {sorted(missed)}"


def budgets_passed(history):
    """The model bills no more than a budget allows. A history that spans midnight has each budget twice."""
    days = len({each["at"] // 86_400 for each in history["limits"] + history["billed"]})
    for name, (billed, limit, _) in budgets(history).items():
        if billed > limit * days:
            yield f"{name} was billed {billed} calls, against a limit of {limit}"


def two_writers(history):
    """Once another replica has taken a session, the earlier one commits nothing and begins nothing in it.

    It may finish a call that it had begun. A pause can also fall between the runtime's decision to make a call and the
    call's first line, so a call that shows late counts as begun in time if both of these hold:
    - the replica has run for less than NOTING since it lost the session;
    - the call before it in its strand ended before that loss, and before any pause that the loss fell in.
    """
    takers, ends = _Takers(history), _grouped(((x["process"], x["strand"]), x["at"]) for x in history["ended"])
    for each in history["committed"]:
        if takers.lost_at(each) is not None:
            yield f"{each['process']} committed in session {each['session']}, which it did not have, at {each['at']}"
    for each, lost_at in late_calls(history):
        pauses = _pauses(history, each["process"])
        ran = each["at"] - lost_at - sum(max(min(to, each["at"]) - max(since, lost_at), 0) for since, to in pauses)
        decided_by = next((since for since, to in pauses if since <= lost_at <= to), lost_at)
        if ran >= NOTING or any(decided_by < at < each["at"] for at in ends[each["process"], each["strand"]]):
            yield f"{each['process']} began a {each['call']} call for {each['strand']} too late, at {each['at']}"


def wrong_answers(history):
    """What clients were told agrees with what happened."""
    receipts, forgotten = _grouped((each["name"], each["receipt"]) for each in history["effect"]), history.forgotten()
    denied = {each["args"]["run"] for each in history.requests("decide") if not each["args"]["approve"]}
    originals = {each["value"]: each["args"]["run"] for each in history.answers("retry")}
    for run, name, receipt in history.receipts():
        if name.partition("/")[0] != originals.get(run, run) or receipt not in [None, *receipts[name]]:
            yield f"run {run} has the receipt {receipt} for {name}, which no effect of its own gave"
    approved_at = {}
    for each in history.requests("decide"):
        if (run := each["args"]["run"]) not in denied:
            approved_at.setdefault(originals.get(run, run), each["at"])
    refunds = {each["args"]["run"] for each in history.requests("submit") if each["args"]["role"] == "refunder"}
    for each in history["effect"]:
        if each["name"] in refunds and each["at"] < approved_at.get(each["name"], math.inf):
            yield f"effect {each['name']} had no approval"
    read = history.messages_read()
    for each in history["refused"]:
        if (each["mailbox"], *each["message"]) in read:
            yield f"{each['mailbox']} read {each['message']}, which was refused"
    ledgers = {each["mailbox"]: each["messages"] for each in history["mailbox"]}
    for each in history.answers("call"):
        args, position = each["args"], each["value"]
        if ledgers.get(f"ledger-{args['ledger']}", [])[position : position + 1] != [[args["sender"], args["n"]]]:
            yield f"call {args} was told position {position}, which the ledger does not have it in"
    for run, streams in _grouped((each["args"]["run"], each["value"]) for each in history.answers("events")).items():
        for types in streams:
            if types[:1] != ["run_accepted"] or types[-1:] != ["run_finished"] or types.count("run_finished") > 1:
                yield f"the events of {run} were {types}"
    for each in history.answers("transcript"):
        if each["value"] and each["args"]["session"] in forgotten:
            yield f"session {each['args']['session']} still has turns after it was forgotten"


def refusals_in_drains(history):
    """While the only fault is a drain, no replica refuses anything."""
    for each in _refusals(history):
        if _in_calm(history, each):
            yield _described(each)


def other_errors(history):
    """At other times, a replica may refuse only for want of the database. Nothing hangs, and no replica stops."""
    for each in _refusals(history):
        if each["error"] != "storage_unavailable" and not _in_calm(history, each):
            yield _described(each)
    for each in history["broken"]:
        yield each["what"]


def never_happened(history):
    """A history proves nothing about a fault or a kind of work that it lacks."""
    spent = budgets(history)
    billed, limit, refused = spent.pop("the day", (0, 0, False))
    endings = {run: told[0] for run, told in history.endings().items()}
    roles = {each["args"]["run"]: each["args"]["role"] for each in history.requests("submit")}
    completed = {roles.get(run) for run, ending in endings.items() if ending["status"] == "completed"}
    senders = [sender for each in history["mailbox"] for sender, _ in each["messages"]]
    decisions = {each["args"]["approve"] for each in history.answers("decide")}
    takers, drained_at = _Takers(history), {each["process"]: each["at"] for each in history.requests("drain")}
    happened = {
        **{f"the fault {name}": any(each["fault"] == name for each in history["fault"]) for name in FAULTS},
        **{f"a takeover after {name}": name in takeovers(history) for name in TAKEOVERS},
        **{f"a {op} that succeeded": history.answers(op) for op in OPERATIONS},
        **{f"a completed {role}": role in completed for role in ("clerk", "refunder", "order", "collector")},
        "an approval and a denial": len(decisions) == 2,
        "a cancelled run": any(each["status"] == "cancelled" for each in endings.values()),
        "an effect whose receipt reached its run": any(receipt for *_, receipt in history.receipts()),
        "a turn that saw an earlier one": any(each.get("turns", ())[1:] for each in history["began"]),
        "an actor's message to another": any("/copy" in sender for sender in senders),
        "an actor's timer": any("/timer/" in sender for sender in senders),
        "a firing": any(each["due"] for each in history["firings"]),
        "an audited commit": history["committed"],
        "a request to a replica that lacked the session": any(
            takers.is_anothers(each["process"], each["args"]["session"], each["at"])
            for each in history.requests("submit")
        ),
        "a request to a replica that drained": any(
            each["sent_at"] > drained_at.get(each["process"], math.inf) and _in_calm(history, each)
            for each in history.answers("submit")
        ),
        # Calls that a dead replica may have sent stay spent, so some of a budget can go unbilled.
        "a refusal by the day's budget, with most of it billed": refused and billed > limit / 2,
        "a refusal by an account's budget, with all of it billed": any(x[2] and x[0] >= x[1] for x in spent.values()),
    }
    for what, did in happened.items():
        if not did:
            yield f"the history lacks {what}"


RULES = (
    lost_work,
    repeats,
    disorder,
    budgets_passed,
    two_writers,
    wrong_answers,
    refusals_in_drains,
    other_errors,
    never_happened,
)


# Figures


def budgets(history):
    """For each budget: the calls that were billed, its limit, and whether it refused a run."""

    def budget_of(call):
        if (call.get("model") or "").endswith("paid"):
            return "the day"
        return call["account"] if (call.get("account") or "").startswith("account-") else None

    endings, billed = history.endings(), Counter(map(budget_of, history["billed"]))
    runs = (each["args"] for each in history.requests("submit"))
    refused = {budget_of(x) for x in runs if any(each["error"] == "budget_exceeded" for each in endings[x["run"]])}
    return {
        name: (billed[name], limits["day" if name == "the day" else "account"], name in refused)
        for limits in history["limits"]
        for name in sorted((billed.keys() | refused) - {None})
    }


def takeovers(history):
    """For each kind of fault, the seconds from it until another replica made the interrupted run's next model call."""
    calls, pauses = _grouped((each["strand"], each) for each in history["began"]), defaultdict(list)
    for fault in history["fault"]:
        since_its_tool = dropwhile(lambda call: call["call"] != "tool", calls[fault["run"]])
        if call := next((each for each in since_its_tool if each["process"] != fault["process"]), None):
            pauses[fault["fault"]].append(max(call["at"] - fault["at"], 0))  # a starved replica may lose it sooner
    return dict(pauses)


def late_calls(history):
    """Each call that shows after its replica lost the session, and the time of that loss."""
    takers = _Takers(history)
    return [(each, lost_at) for each in history["began"] if (lost_at := takers.lost_at(each)) is not None]


class _Takers:
    def __init__(self, history):
        self._takes = _grouped((each["session"], each) for each in history["took"])

    def lost_at(self, event):
        """None if the event's process was the last to take its session; minus infinity if it never had it."""
        lost_at = -math.inf
        for take in reversed(self._before(event["session"], event["at"])):
            if take["process"] == event["process"]:
                return None if lost_at == -math.inf else lost_at
            lost_at = take["at"]
        return -math.inf

    def is_anothers(self, process, session, at):
        return any(take["process"] != process for take in self._before(session, at)[-1:])

    def _before(self, session, at):
        takes = self._takes[session]
        return takes[: bisect_right(takes, at, key=lambda take: take["at"])]


def _refusals(history):
    """The errors, but for those that a request earns by coming second: after its own twin, or after a forget."""
    forgotten = history.forgotten()
    decisions = Counter(each["args"]["run"] for each in history.requests("decide"))
    for each in history["answer"]:
        match each:
            case {"op": "decide", "error": "not_waiting", "args": {"run": run}} if decisions[run] > 1:
                pass
            case {"op": "submit", "error": "result_evicted" | "unknown_run", "args": {"run": run}} if run in forgotten:
                pass
            case {"error": _}:
                yield each


def _in_calm(history, answer):
    spans = _spans(history["calm_began"], history["calm_ended"])
    return any(since <= answer["sent_at"] and answer["at"] <= to for since, to in spans)


def _pauses(history, process):
    return _spans(*([x for x in history[kind] if x["process"] == process] for kind in ("paused", "resumed")))


def _spans(starts, ends):
    """The last may not have ended."""
    return list(zip((each["at"] for each in starts), [*(each["at"] for each in ends), math.inf], strict=False))


def _described(answer):
    return f"{answer['process']} answered {answer['op']} {answer['args']} with {answer['error']}: {answer['message']}"


def _grouped(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups
