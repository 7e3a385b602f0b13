"""What only a shared, remote journal has to face."""

import asyncio
import itertools
from contextlib import asynccontextmanager, closing, suppress

import pytest

from runtime.errors import UsageError
from runtime.journal import Accept, Add, Append, Put
from tests.journal.rig import Place, failure, outcomes, refused, running
from tests.support.postgres import PASSWORD
from tests.support.waiting import until

pytestmark = pytest.mark.postgres

IN_TRANSACTION = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle in transaction'"


class Wire:
    """Stands between a client and the test's server, and breaks or freezes at a chosen message."""

    def __init__(self):
        self.lose_answer_to = None
        self.freeze_in = None
        self.freeze_answer_at = None
        self.sprung = asyncio.Event()
        self.thawed = asyncio.Event()
        self._frozen = False

    @asynccontextmanager
    async def to(self, place):
        address, folder = place.url.split("?host=")
        links = []

        async def link(from_client, to_client):
            links.append(asyncio.current_task())
            from_server, to_server = await asyncio.open_unix_connection(f"{folder}/.s.PGSQL.5432")
            lost = asyncio.Event()
            with closing(to_client), closing(to_server), suppress(ConnectionError):  # as when the server ends a client
                await asyncio.gather(self._up(from_client, to_server, lost), self._down(from_server, to_client, lost))

        async with await asyncio.start_unix_server(link, f"{folder}/.s.PGSQL.5433"):
            yield Place(None, f"{address}?host={folder}&port=5433")
            await asyncio.wait(links)

    async def _freeze(self):
        self._frozen = True
        self.sprung.set()
        await self.thawed.wait()

    async def _hear(self, from_server):
        """A paused client hears nothing, not even that the server has ended it. Else it would connect again."""
        try:
            return await from_server.read(1 << 20)
        finally:
            if self._frozen:
                await self.thawed.wait()

    async def _up(self, reader, writer, lost):
        while data := await reader.read(1 << 20):
            if self.lose_answer_to and self.lose_answer_to in data:
                self.lose_answer_to = None
                lost.set()
            if self.freeze_in and self.freeze_in in data:
                cut, self.freeze_in = data.index(self.freeze_in), None
                writer.write(data[:cut])
                await self._freeze()
                data = data[cut:]
            writer.write(data)
        writer.close()

    async def _down(self, reader, writer, lost):
        while data := await self._hear(reader):
            if lost.is_set():
                self.sprung.set()
                break
            if self.freeze_answer_at and self.freeze_answer_at in data:
                self.freeze_answer_at = None
                await self._freeze()
            writer.write(data)
        writer.close()


@pytest.mark.parametrize("mode", ["fast", "immediate"])
async def test_while_the_server_restarts_work_waits_and_new_work_is_refused(postgres, database, mode):
    async with running(database) as rig:
        journal, stop = rig.journal, False
        lease = (await journal.open_session("s", "me")).lease
        await journal.commit(lease, Accept("r", "s", ""))

        async def work(task):
            for seq in itertools.count():
                if stop:
                    return seq
                await journal.commit(lease, Append("r", task, seq, ""), Add("s", "steps", 1))
            raise AssertionError

        workers = asyncio.gather(*map(work, "abc"))
        await asyncio.to_thread(postgres.stop, mode)
        await until(lambda: rig.describe()["trouble"])
        with refused("storage_unavailable", "check that PostgreSQL is running"):
            await journal.commit(lease, Accept("new", "s", ""))
        assert await failure(journal.fail_fast.run("r")) == "storage_unavailable"
        assert PASSWORD not in str(rig.describe())
        stop = True
        await asyncio.to_thread(postgres.start)
        steps = sum(await workers)
        assert steps == len(await journal.entries("r")) == int(await journal.value("s", "steps"))
        assert await journal.run("new") is None


async def test_a_restart_that_is_over_goes_unnoticed(postgres, database):
    async with running(database) as rig:
        await rig.journal.commit(None, Accept("1", "s", ""))
        await asyncio.to_thread(postgres.restart)
        await rig.journal.commit(None, Accept("2", "s", ""))
        assert len(await rig.journal.runs()) == 2


async def test_a_commit_whose_acknowledgement_is_lost_is_applied_once(database):
    wire = Wire()
    async with wire.to(database) as place, running(place) as rig:
        await until(lambda: rig.describe()["size"] is not None)
        await rig.journal.runs()
        wire.lose_answer_to = b"COMMIT"
        writes = [Add("s", "n", 1), Accept("r", "s", ""), Accept("r", "s", "")]
        assert await outcomes(rig.journal.commit(None, write) for write in writes) == [None, None, "run_exists"]
        assert wire.sprung.is_set()
        assert await rig.journal.value("s", "n") == "1"


@pytest.mark.parametrize(
    ("where", "ended_first"), [(b"COMMIT", False), (b"COMMIT", True), (b"in mid-statement", False)]
)
async def test_a_client_paused_in_a_transaction_does_not_keep_its_session(database, where, ended_first):
    wire = Wire()
    async with wire.to(database) as place, running(place, lease="10ms") as paused, running(database) as other:
        lease = (await paused.journal.open_session("s", "paused")).lease
        await until(lambda: paused.describe()["size"] is not None)  # or retention's COMMIT might be the one to freeze
        await paused.journal.runs()
        wire.freeze_in = where
        late = paused.journal.commit(lease, Put("s", "x", "in mid-statement"))
        await wire.sprung.wait()
        try:
            if ended_first:  # by the server, before anyone wants its locks
                await until(lambda: not database.sql(IN_TRANSACTION))
            async with asyncio.timeout(20):
                opened = await until(lambda: other.journal.open_session("s", "other"))
        finally:
            wire.thawed.set()
        assert await failure(late) == "fenced"
        assert opened.values == await other.journal.values("s") == {}


async def test_a_client_paused_while_reading_a_long_answer_does_not_keep_its_session(database):
    wire = Wire()
    async with wire.to(database) as place, running(place) as paused, running(database) as other:
        await other.journal.commit(None, Put("s", "long", "long answer " * 300_000))
        wire.freeze_answer_at = b"long answer"
        late = asyncio.ensure_future(paused.journal.open_session("s", "paused"))
        await wire.sprung.wait()
        try:
            async with asyncio.timeout(20):
                assert await other.journal.open_session("s", "other")
        finally:
            wire.thawed.set()
        assert await late is None


async def test_runtimes_that_start_together_agree_on_every_owner_and_count(database):
    everyone = asyncio.Barrier(3)

    async def runtime(owner):
        async with running(database) as rig:
            await everyone.wait()
            sessions = [str(n) for n in range(200)][:: -1 if owner == "b" else 1]
            opened = await asyncio.gather(*(rig.journal.open_session(session, owner) for session in sessions))
            won = [each.lease for each in opened if each]
            await asyncio.gather(*(rig.journal.commit(lease, Add("", "n", 1)) for lease in won))
            await everyone.wait()
            assert await rig.journal.value("", "n") == "200"
            return len(won)

    assert sum(await asyncio.gather(*map(runtime, "abc"))) == 200


@pytest.mark.parametrize("password", ["hunter2", "hun@ter2", "hun/ter2", "hun%zzter2", "hun ter2"])
async def test_a_wrong_or_unescaped_password_is_never_shown(database, password):
    with pytest.raises(UsageError, match="password") as raised:
        async with running(Place(None, database.url.replace(PASSWORD, password))):
            pass
    assert "hun" not in raised.value.message
    assert "ter2" not in raised.value.message
