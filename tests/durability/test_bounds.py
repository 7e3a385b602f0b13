"""What must stay bounded in a runtime that is never stopped."""

from runtime import Limits, Role, Runtime, tool
from runtime.config import Config
from runtime.testing import ScriptedModel, tool_call

MAX_SIZE = 1_000_000


async def test_the_journal_keeps_to_its_size_though_a_busy_session_always_has_a_run_unfinished(tmp_path):
    config = Config.model_validate({"journal": {"max_size": MAX_SIZE}})
    model = ScriptedModel(lambda request: tool_call("refund") if request.tools else "word" * 5000)
    roles = {"cashier": Role(tools=[tool(lambda: None, name="refund", approval=True)])}
    async with Runtime(config, state_dir=tmp_path, model=model, roles=roles, limits=Limits(turns_per_session=2)) as rt:
        parked = await rt.submit("Refund.", role="cashier", session="alerts")
        for number in range(60):
            await rt.ask("writer", f"Alert {number}.", session="alerts")
        assert (await parked.report()).status == "waiting"
    assert (tmp_path / "journal.sqlite3").stat().st_size < 1.2 * MAX_SIZE
