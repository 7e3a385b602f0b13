import time
from collections import Counter

import pytest

from runtime.journal import Accept, Add, Put, spending_prefix
from tests.journal.rig import failure, outcomes, running
from tests.support.waiting import until


def accept(journal, id, session, account):
    return journal.commit(None, Accept(id, session, "{}", account=account, chosen_session=True))


async def test_a_session_is_its_first_runs_accounts(durable):
    async with running(durable) as rig:
        await rig.journal.commit(None, Put("old", "turn/1", "{}"))
        asked = [("a", "acme"), ("a", "beta"), ("a", None), ("a", "acme"), ("b", None), ("b", "acme"), ("old", "acme")]
        kinds = await outcomes([accept(rig.journal, str(n), *each) for n, each in enumerate(asked)])
        assert [n for n, kind in enumerate(kinds) if kind == "session_taken"] == [1, 2, 5, 6]
        assert await failure(accept(rig.journal, "7", "a", None)) == "session_taken"
    assert durable.sql("SELECT id, account FROM runs ORDER BY n") == [("0", "acme"), ("3", "acme"), ("4", None)]


@pytest.mark.postgres
async def test_two_clients_never_give_one_session_to_two_accounts(database):
    async with running(database) as one, running(database) as two:
        for n in range(20):
            claims = [accept(one.journal, f"a{n}", str(n), "acme"), accept(two.journal, f"b{n}", str(n), "beta")]
            assert Counter(await outcomes(claims)) == {None: 1, "session_taken": 1}


async def test_spending_goes_at_its_own_age(durable):
    old, recent = (spending_prefix(time.time() - days * 86_400, "acme") for days in (92, 89))
    async with running(durable) as rig:
        await rig.journal.commit(None, *(Add("", name, 1) for name in (old, recent, "schedule/x", "spent/x")))
    async with running(durable) as rig:

        async def is_gone():
            return await rig.journal.value("", old) is None

        await until(is_gone)
        assert (await rig.journal.values("")).keys() == {recent, "schedule/x", "spent/x"}
