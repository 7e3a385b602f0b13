"""The journal says which runs are ahead of which, and refuses one that would have too many."""

import asyncio

import pytest

from runtime import Runtime
from runtime.config import Config
from runtime.journal import Accept, Finish, Park
from runtime.testing import ScriptedModel, hang
from tests.journal.rig import outcomes, running


async def test_the_runs_ahead_are_the_sessions_earlier_unfinished_ones_but_for_durable_actors(journal):
    await journal.commit(None, *(Accept(run, "s", "") for run in ("z", "_actor:s/cart/0", "done", "a", "m", "later")))
    await journal.commit(None, Accept("apart", "t", ""), Finish("done", "completed", ""), Park("a", None, ()))
    assert list((await journal.ahead_of("m")).items()) == [("z", False), ("a", True)]
    assert await journal.ahead_of("apart") == await journal.ahead_of("nobody") == {}


async def test_in_one_batch_the_first_are_accepted_and_a_run_that_has_just_finished_makes_room(journal):
    writes = [*(Accept(run, "s", "", most_ahead=1) for run in "abca"), Finish("a", "completed", "")]
    commits = [journal.commit(None, each) for each in (*writes, Accept("d", "s", "", most_ahead=1))]
    assert await outcomes(commits) == [None, None, "busy", "run_exists", None, None]
    assert [each.id for each in await journal.runs()] == ["d", "b", "a"]


async def test_a_queue_keeps_its_order_through_a_restart(durable):
    def runtime(script):
        config = Config(journal={"url": durable.url}, runtime={"on_busy": "queue", "drain": 0.01})
        return Runtime(config, state_dir=durable.folder, model=ScriptedModel(script))

    async with runtime(lambda _: hang()) as rt:
        await asyncio.gather(*(rt.submit(text, id=text, role="writer", session="s") for text in "zyxw"))
    async with runtime(lambda request: "".join(each.text for each in request.messages[::2])) as rt:
        assert await rt.ask("writer", "v", session="s") == "zyxwv"


@pytest.mark.postgres
async def test_clients_that_race_cannot_pass_the_bound(database):
    async with running(database) as one, running(database) as other:
        for session in map(str, range(20)):
            accepts = [
                (x.journal, Accept(f"{session}.{n}", session, "", most_ahead=0)) for n, x in enumerate((one, other))
            ]
            ends = await outcomes([journal.commit(None, accept) for journal, accept in accepts])
            assert ends in ([None, "busy"], ["busy", None])
