from runtime.journal import Accept, Append, Delivered, Finish, Keep, Rewind
from tests.journal.rig import outcomes, running


async def test_a_rewind_drops_what_came_before_it_even_in_its_own_batch(journal):
    await journal.commit(None, Accept("a", "s", ""), Accept("b", "s", ""), Append("a", "t", 0, "stored"))
    commits = [
        [Append("a", "t", 1, "queued"), Keep("a", "old", b"x"), Append("b", "t", 0, "another run's")],
        [Rewind("a"), Append("a", "t", 0, "new")],
        [Append("a", "t", 1, "later")],
        [Rewind("nobody")],
    ]
    assert await outcomes(journal.commit(None, *each) for each in commits) == [None, None, None, "unknown_run"]
    assert [[each.data for each in await journal.entries(run)] for run in "ab"] == [["new", "later"], ["another run's"]]
    assert await journal.blob("a", "old") is None


async def test_a_finished_run_is_unfinished_once_it_is_rewound(journal):
    await journal.commit(None, Accept("a", "s", ""), Keep("a", "old", b"x"), Finish("a", "completed", "{}"))
    await journal.commit(None, Rewind("a"))
    assert [(x.id, x.status, x.result) for x in await journal.runs(unfinished=True)] == [("a", "running", None)]
    assert await journal.blob("a", "old") is None


async def test_an_id_keeps_its_reply_until_it_is_both_old_and_not_among_the_latest(place):
    moments = [1e9]
    async with running(place, now=lambda: moments[0]) as rig:
        journal = rig.journal

        async def replies():
            return [await journal.reply("s", "to", id) for id in ("lasting", "0", "1", "2")]

        await journal.commit(None, Accept("a", "s", ""), Delivered("a", "s", "to", "lasting", "7", lasting=True))
        for id in "012":
            moments[0] += 1
            await journal.commit(None, Delivered("a", "s", "to", id))
        await journal.commit(None, Delivered("a", "s", "to", "2", "reply"), Delivered("a", "s", "to", "2"))
        await journal.commit(None, Delivered("a", "s", "to", "2"), Rewind("a", ids_since=1e9, ids_kept=1))
        assert await replies() == ["7", "", "", "reply"]
        await journal.commit(None, Rewind("a", ids_since=2e9, ids_kept=2))
        assert await replies() == ["7", None, "", "reply"]
