"""The database under the real journal: SQLite in memory, which outlives processes and fails when told to."""

import asyncio

from runtime.journal import _actor, _open
from runtime.journal._database import StorageError
from runtime.journal._schema import current_format
from runtime.journal._sqlite import Sqlite

from .scheduler import NOON

# Who joins as a replica, and whose session each entry goes into. A run's first entries need no lease.
_TRIGGERS = [
    "joins AFTER INSERT ON replicas BEGIN SELECT joins(NEW.name); END",
    "accepts AFTER INSERT ON runs BEGIN SELECT accepts(NEW.id); END",
    """appends AFTER INSERT ON entries BEGIN
    SELECT appends(r.id, s.owner) FROM runs r LEFT JOIN sessions s USING (session) WHERE r.id = NEW.run; END""",
]
_run_batch = _actor.LoopJournalActor.run


class Storage:
    """One process has it at a time, as with a state folder; or, if `shared`, several do, as with PostgreSQL."""

    def __init__(self, world, shared):
        self.world = world
        self.shared = shared
        self.connection = None
        self.listeners = {}
        self.outages = 0
        self.changes = 0  # as of the last transaction, to tell one that wrote nothing
        self.accepted = set()  # in this transaction

    def watch_writers(self):
        """Only a session's owner may add to its runs."""
        world, replicas = self.world, {}

        def appends(run, owner):
            is_owner = run in self.accepted or replicas.get(owner) is world.running_process
            world.require(is_owner, "two writers", f"{world.running_process.name} wrote to {run}, owned by {owner}")

        self.connection.create_function("joins", 1, lambda name: replicas.update({name: world.running_process}))
        self.connection.create_function("accepts", 1, self.accepted.add)
        self.connection.create_function("appends", 2, appends)
        for trigger in _TRIGGERS:
            self.connection.execute(f"CREATE TEMP TRIGGER {trigger}")

    def query(self, sql, *parameters):
        return self.connection.execute(sql, parameters).fetchall()

    def rows_with(self, text):
        """Apart from mail, which may wait a minute for a replica that has died."""
        return [row for row in self.connection.iterdump() if text in row and not row.startswith('INSERT INTO "mail"')]

    def install(self):
        """Runtimes open this database, and each batch takes time on its way there and back."""

        async def run(actor, batch):
            process = self.world.running_process
            await process.reach_storage()
            answer = await _run_batch(actor, batch)
            await process.reach_storage()
            return answer

        _actor.LoopJournalActor.run = run
        _open.Sqlite = _open._postgres = lambda *_, now=None: Connection(self, self.world.running_process, now)


class Connection(Sqlite):
    def __init__(self, storage, process, now):
        super().__init__(None, now=now or (lambda: NOON + storage.world.now))
        self.format = current_format()
        self._storage = storage
        self._process = process
        self._connection = storage.connection
        self._listeners = storage.listeners
        self.has_listeners = storage.shared

    def open(self):
        if self._connection is None:
            super().open()
            self._storage.connection = self._connection
            if self._storage.shared:
                self._storage.watch_writers()
        elif not self._storage.shared:
            self.begin(write=True)
            self._end_leases()
            self.commit()

    def close(self):
        """The next process uses the same one."""

    def begin(self, *, write):
        if self._storage.outages or self._process.is_cut_off or not self._process.alive:
            raise StorageError("storage_unavailable", "the database is away")
        super().begin(write=write)
        self._storage.accepted.clear()

    def commit(self):
        is_write = self._is_writing and self._connection.total_changes != self._storage.changes
        if is_write:
            self._process.reach("write")
            if not self._process.alive or self._process.reach("failed write"):
                self.rollback()
                raise StorageError("storage_unavailable", "the commit failed", in_doubt=True)
        super().commit()
        self._storage.changes = self._connection.total_changes
        if is_write:
            self._process.reach("acknowledgement")
            if self._process.reach("lost acknowledgement"):
                raise StorageError("storage_unavailable", "the connection broke", in_doubt=True, passing=True)

    def rollback(self):
        super().rollback()
        self._storage.changes = self._connection.total_changes

    async def listen(self, channels, hear, greeting):
        """A notice takes time, and may be lost."""
        process = self._process

        def listener(payload):
            if process.alive and not (process.is_cut_off or process.reach("lost notice")):
                process.loop.call_later(self._storage.world.latency(), hear, payload)

        self._listeners[listener] = channels
        try:
            hear(greeting)
            await asyncio.Future()
        finally:
            del self._listeners[listener]
