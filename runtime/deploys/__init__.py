"""Before a deploy: would the unfinished runs resume on the new code and config?

    check = await check_runs(Runtime(state_dir="state", roles=roles))
    assert check.passed, check.findings

Each run is resumed by the runtime's own code, alone, on a copy that drops its writes. It goes as far as it can without
a step, a tool, a plain body, a send or a model call, and is judged by where it then stands.
"""

from runtime.deploys._check import RunsCheck, check_runs
from runtime.deploys._findings import Finding

__all__ = ["Finding", "RunsCheck", "check_runs"]
