"""`run_finished` has one shape, however a reader comes by it."""

import pytest

from runtime import Runtime
from runtime.testing import ScriptedModel

FIELDS = {"status", "error", "usage", "output", "joined", "seconds"}


@pytest.mark.virtual_time
async def test_it_is_the_same_live_afterwards_and_from_the_journal():
    async with Runtime(model=ScriptedModel("Done.", delay=3)) as rt:
        run = await rt.submit("go", role="writer")
        live, late, resumed = [
            [each.data async for each in run.events(["run_finished"], after=after)] for after in (None, None, 0)
        ]
    assert live[0].keys() == FIELDS
    assert (live[0]["status"], live[0]["output"]) == ("completed", "Done.")
    assert live == late == resumed == [{**live[0], "seconds": pytest.approx(3, abs=0.1)}]


async def test_a_handle_still_gives_it_once_the_journal_has_closed():
    async with Runtime(model=ScriptedModel("Done.")) as rt:
        run = await rt.submit("go", role="writer")
        await run.result()
    [event] = [each async for each in run.events()]
    assert (event.data.keys(), event.data["output"], event.data["seconds"]) == (FIELDS, "Done.", None)
