"""What happened in a simulation, and how it ended."""

import hashlib
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Outcome:
    """`rule` and `why` are set if an oracle failed. `counts` has how often each fault, workload and ending came."""

    seed: int
    rule: str | None = None
    why: str | None = None
    lines: list[str] = field(default_factory=list)
    counts: Counter = field(default_factory=Counter)

    @property
    def digest(self):
        return hashlib.sha256("\n".join(self.lines).encode()).hexdigest()[:16]

    def report(self, last=60):
        replay = f"python -m tests.simulation --seed {self.seed} --trace"
        return "\n".join([*self.lines[-last:], f"seed {self.seed} broke {self.rule}: {self.why}", replay])
