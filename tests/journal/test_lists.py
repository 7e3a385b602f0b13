import asyncio
import json
import random

import pytest

from runtime.journal import Accept, Push, Put
from tests.journal.rig import running


def push(text, report, most=12, session=""):
    return Push(session, "list/", text, most, "r", str(report))


async def listed(journal, session=""):
    return [json.loads(value) for value in (await journal.values(session, "list/")).values()]


async def dropped(journal, report):
    return json.loads(await journal.blob("r", str(report)))


async def test_pushes_that_share_a_transaction_act_as_they_would_one_by_one(journal):
    draw, expected, reports = random.Random(16), [], []
    texts = [draw.choice("aé\0\U0001f600") * draw.randint(1, 7) for _ in range(200)]
    for text in texts:
        expected, gone = [*(each for each in expected if each != text), text], []
        while len("".join(expected)) > 12:
            gone.append(expected.pop(0))
        reports.append(gone)
    await journal.commit(None, Accept("r", "s", "{}"))
    for start in range(0, 200, 25):
        await asyncio.gather(*(journal.commit(None, push(texts[n], n)) for n in range(start, start + 25)))
    assert await listed(journal) == expected
    assert await asyncio.gather(*(dropped(journal, n) for n in range(200))) == reports


async def test_a_push_that_is_sent_again_does_nothing(journal):
    await journal.commit(None, Accept("r", "s", "{}"), push("first", 1), push("second", 2), push("first", 1))
    await journal.commit(None, push("first", 1), push("apart", 3, session="s"))
    assert (await listed(journal), await listed(journal, "s")) == (["first", "second"], ["apart"])


async def test_a_push_follows_the_items_of_format_1_and_drops_their_copies(journal):
    in_a_century = 4_900_000_000 * 10**9
    old = [Put("", f"list/{in_a_century + n:020}r-abccall_1", json.dumps(text)) for n, text in enumerate("aba")]
    await journal.commit(None, Accept("r", "s", "{}"), *old)
    await journal.commit(None, push("c", 1, most=3))
    assert (await listed(journal), await dropped(journal, 1)) == (["b", "a", "c"], [])


@pytest.mark.postgres
async def test_two_clients_of_one_database_lose_no_push(database):
    async def push_all(journal, texts):
        for text in texts:
            await journal.commit(None, push(text, text))

    texts = [f"{n:03}" for n in range(200)]
    async with running(database) as one, running(database) as two:
        await one.journal.commit(None, Accept("r", "s", "{}"))
        await asyncio.gather(push_all(one.journal, texts[:100]), push_all(two.journal, texts[100:]))
        gone = [each for text in texts for each in await dropped(one.journal, text)]
        kept = await listed(two.journal)
    assert (len(kept), sorted(kept + gone)) == (4, texts)
