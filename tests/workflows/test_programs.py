import pytest

from tests.workflows.programs import check


@pytest.mark.parametrize("seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
async def test_a_crash_at_any_write_repeats_no_effect_and_changes_no_value(seed):
    assert await check(seed) > 6
