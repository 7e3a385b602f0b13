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
    def verdict(self):
        digest = hashlib.sha256("\n".join(self.lines).encode()).hexdigest()[:16]
        return f"seed {self.seed} ({digest}) " + (f"broke {self.rule}: {self.why:.400}" if self.rule else "passed")
