"""Faults to put into the runtime, which show that the oracles can fail. Each is one edit of a function's source."""

import inspect
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple


class Planted(NamedTuple):
    function: str
    old: str
    new: str

    def plant(self):
        function = inspect.unwrap(resolve_name(self.function))
        path = function.__code__.co_filename
        own, source = inspect.getsource(function), Path(path).read_text()
        assert own.count(self.old) == 1, f"{self.function} has changed; plant this fault another way"
        module = compile(source.replace(own, own.replace(self.old, self.new)), path, "exec")
        [function.__code__] = (each for each in _code_in(module) if each.co_qualname == function.__qualname__)


def _code_in(code):
    for each in filter(inspect.iscode, code.co_consts):
        yield each
        yield from _code_in(each)


PLANTED = {
    "dropped-intent": Planted(
        "runtime.calls._tool:run_tool",
        "await caller.commit(Intended(call_id=call.id, arguments=use.other_arguments))",
        "pass",
    ),
    "dropped-step-intent": Planted("runtime.workflows._step:perform_step", "await replay.begin(step)", "pass"),
    "missing-fence": Planted("runtime.journal._commits:_check_leases", "len(held) < len(leases)", "False"),
    "forgotten-message-ids": Planted("runtime.journal._messages:replies", "found.get(i)", "None"),
    "early-acceptance": Planted(
        "runtime.sessions._submissions:Submissions._submit",
        "await asyncio.shield(self._accept(run, along, other))",
        "self._accept(run, along, other).add_done_callback(lambda each: each.exception())",
    ),
    "ignored-denial": Planted("runtime.calls._approval:approval", "not answer.approved", "False"),
    "cut-answer": Planted("runtime.agents._corrections:correction_for", 'answer.stop == "length"', "False"),
    "uncharged-call": Planted(
        "runtime.calls._budget:_LocalReservation.charge", "committed := self._store(self.claim.if_lost)", "False"
    ),
}
