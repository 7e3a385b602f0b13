"""Which recorded step answers which call of the code."""

from __future__ import annotations

from collections import Counter, OrderedDict, defaultdict
from hashlib import blake2b

from runtime.durable._steps import StepLog, StepRecord, StepType, name_in


class StepMatcher:
    """Gives each call of one replay its step's id.

    That is its name, a hash of what identifies the call, and how many equal calls came before it.

    Attributes:
        effects: The records with an effect that the code has not asked for, oldest first.
    """

    def __init__(self, log: StepLog, salt: str) -> None:
        self._log = log
        self._salt = salt
        self._counts: Counter[str] = Counter()
        self._unclaimed = dict(log.records)
        self.effects = OrderedDict(
            (id, each) for id, each in log.records.items() if each.has_effect and not each.waived
        )
        self._by_name: defaultdict[str, OrderedDict[str, StepRecord]] = defaultdict(OrderedDict)
        for id, each in log.records.items():
            if name := each.reused_by or (each.type in ("sleep", "timer") and name_in(id)):
                self._by_name[name][id] = each

    def claim(self, name: str, identity: str, type: StepType) -> str:
        """The id of the record that answers this call, or else a new one."""
        digest = blake2b(f"{self._salt}\0{name}\0{identity}".encode(errors="replace"), digest_size=8).hexdigest()
        while True:
            self._counts[digest] += 1
            id = f"{name}-{digest}-{self._counts[digest]}"
            if id in self._unclaimed or id not in self._log.records:
                break
        record = self._unclaimed.get(id)
        if self._unclaimed and (record is None or record.overruled):
            record = self._stand_in(name, type) or record
        if record:
            id = record.id
            del self._unclaimed[id]
            self.effects.pop(id, None)
            self._by_name[record.reused_by or name_in(id)].pop(id, None)
        return id

    def holds_up(self, name: str) -> bool:
        """Whether a new effect with that name must wait, since it may be a recorded one in another form."""
        if name in self._log.allowed:
            return any(name_in(id) == name for id in self.effects)
        return bool(self.effects)

    def unclaimed_waits(self) -> list[StepRecord]:
        return [each for id, each in self._log.open.items() if id in self._unclaimed and not each.has_effect]

    def _stand_in(self, name: str, type: StepType) -> StepRecord | None:
        """A record with another id: one that an operator chose, or a sleep at this place whose length differs."""
        records = self._by_name[name]
        while (record := next(iter(records.values()), None)) and self._is_claimed(record.before):
            del records[record.id]
        if record and type in ("sleep", "timer") and self.effects:
            return record if record.began < next(iter(self.effects.values())).began else None
        return record

    def _is_claimed(self, id: str | None) -> bool:
        return id in self._log.records and id not in self._unclaimed
