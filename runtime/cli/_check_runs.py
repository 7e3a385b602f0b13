"""`check --runs`."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import asdict

from runtime import Runtime
from runtime.config import Config
from runtime.deploys import RunsCheck, check_runs

from ._exit import Status
from ._layout import count
from ._paths import Paths
from ._terminal import one_line, out, out_json, tell

_IDS_SHOWN, _CAUSES_SHOWN = 5, 50
_SUMS = {
    "diverges": "would diverge",
    "lacks": "would lack something",
    "fails": "would fail",
    "hangs": "would hang",
    "unknown": "cannot be told",
}


async def check_the_runs(
    paths: Paths,
    config: Config,
    *,
    json: bool,
    prompts: bool,
    allow_unknown: bool,
    model: str | None,
    timeout: float | None,
) -> Status:
    runtime = Runtime(config, state_dir=paths.state_dir, model=model)
    check = await check_runs(runtime, prompts=prompts, **({} if timeout is None else {"timeout": timeout}))
    only_unknown = all(each.verdict == "unknown" for each in check.findings)
    passed = check.passed or (allow_unknown and only_unknown)
    if json:
        out_json({"passed": passed, **asdict(check)})
    else:
        out(*_lines(check))
    if only_unknown and not passed:
        tell("beamtree: a run that cannot be told may diverge; to pass all the same, add --allow-unknown")
    return Status.DONE if passed else Status.FAILED


def _lines(check: RunsCheck) -> Iterator[str]:
    """One change often touches a great many runs alike, so each cause is told once."""
    causes: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for each in check.findings:
        causes[each.verdict, each.why].append(each.run)
    for (verdict, why), ids in sorted(causes.items(), key=lambda each: each[0][0] == "unknown")[:_CAUSES_SHOWN]:
        more = f" and {len(ids) - _IDS_SHOWN:,} more" if len(ids) > _IDS_SHOWN else ""
        yield one_line(f"{count(len(ids), 'run')} {_SUMS[verdict]}: {why}")
        yield f"  {one_line(', '.join(ids[:_IDS_SHOWN]))}{more}"
    if len(causes) > _CAUSES_SHOWN:
        yield f"and {count(len(causes) - _CAUSES_SHOWN, 'more cause')}; --json lists them all"
    verdicts: Counter[str] = Counter(each.verdict for each in check.findings)
    sums = (f", {verdicts[verdict]:,} {words}" for verdict, words in _SUMS.items() if verdicts[verdict])
    yield f"{count(check.unfinished, 'unfinished run')}: {check.resume:,} would resume{''.join(sums)}"
