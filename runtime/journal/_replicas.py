"""What replicas, the runtimes that share a journal, keep in it: who is alive, their mail, and the runs they watch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from runtime.journal._batch import BATCH_BYTES, Heartbeat
from runtime.journal._database import Database
from runtime.journal._evictions import hash_of_id
from runtime.journal._notices import notify
from runtime.journal._records import MAIL, MEMBERS, PROGRESS, HeartbeatReply, LiveReplica
from runtime.journal._writes import DropMail, Mail, Notify, Unwatch, Watch

_KEPT_FOR = 60.0  # after its lease, so that one that was only paused finds its mail
_OUTAGE = 2 / 3  # of the lease; each replica renews after a third
_GRACE = 1 / 2
_MOST_MAIL = 500


def record_heartbeats(lease: float, db: Database, heartbeats: Sequence[Heartbeat]) -> list[HeartbeatReply]:
    return [_record_heartbeat(lease, db, each) for each in heartbeats]


def _record_heartbeat(lease: float, db: Database, own: Heartbeat) -> HeartbeatReply:
    if own.name in (cut_off := alive_before_outage(lease, db)):  # the first one back must not take the others' work
        until = [(name, db.now + lease * _GRACE) for name in cut_off]
        for table, name in (("sessions", "owner"), ("replicas", "name")):
            db.change(
                f"""UPDATE {table} SET expires_at = given.until FROM ROWS(replica, until)
                WHERE {name} = given.replica AND expires_at < given.until""",
                until,
            )
    others = {each.name: each for each in alive(db)}
    db.execute(
        """INSERT INTO replicas (name, expires_at, facts) VALUES (?, ?, ?)
        ON CONFLICT (name) DO UPDATE SET expires_at = excluded.expires_at, facts = excluded.facts""",
        own.name,
        db.now + lease,
        own.facts,
    )
    if (listed := others.pop(own.name, None)) is None or listed.facts != own.facts:
        notify(db, [Notify(None, MEMBERS, (own.name,))])
    db.execute("DELETE FROM replicas WHERE expires_at < ?", db.now - _KEPT_FOR)
    _remove_leftovers(db)
    return HeartbeatReply(list(others.values()), lapsed=listed is None)


def alive(db: Database) -> list[LiveReplica]:
    rows = db.query(
        "SELECT name, expires_at, facts, (SELECT count(*) FROM sessions WHERE owner = name) FROM replicas ORDER BY name"
    )
    return [LiveReplica(name, facts, at - db.now, sessions) for name, at, facts, sessions in rows if at > db.now]


def alive_before_outage(lease: float, db: Database) -> list[str]:
    """If none has been heard for long, the database was away. These are the replicas that were alive until then."""
    expiries = db.query("SELECT name, expires_at FROM replicas ORDER BY name")
    last_heard = max((at - lease for _, at in expiries), default=db.now)
    return [name for name, at in expiries if at > last_heard] if db.now - last_heard > lease * _OUTAGE else []


def leave(db: Database, name: str) -> None:
    if db.execute("DELETE FROM replicas WHERE name = ?", name):
        _remove_leftovers(db)
        notify(db, [Notify(None, MEMBERS, (name,))])


def _remove_leftovers(db: Database) -> None:
    db.execute("DELETE FROM mail WHERE recipient NOT IN (SELECT name FROM replicas)")
    db.execute("DELETE FROM watches WHERE replica NOT IN (SELECT name FROM replicas)")


def post(db: Database, letters: list[Mail]) -> None:
    db.change("INSERT INTO mail (recipient, id, body) ROWS", [(each.to, each.id, each.body) for each in letters])
    notify(db, [Notify(each.to, MAIL) for each in letters])


def drop_mail(db: Database, drops: list[DropMail]) -> None:
    db.change(
        "DELETE FROM mail WHERE (recipient, id) IN (SELECT recipient, id FROM ROWS(recipient, id))",
        [(each.to, each.id) for each in drops],
    )


def mail(db: Database, replica: str) -> list[Mail]:
    """The oldest of a replica's letters that have not been dropped."""
    sql = f"""SELECT recipient, id, body FROM mail WHERE n IN (
        SELECT n FROM (SELECT n, sum(size) OVER (ORDER BY n) - size AS ahead FROM (
            SELECT n, {db.LENGTH_OF.format("body")} AS size FROM mail WHERE recipient = ? ORDER BY n LIMIT {_MOST_MAIL}
        ) AS oldest) AS summed WHERE ahead < {BATCH_BYTES}) ORDER BY n"""
    return [Mail(*row) for row in db.query(sql, replica)]


def set_watches(db: Database, writes: list[Watch | Unwatch]) -> None:
    """A watch has only the hash of its run's id, since one that a dead replica left outlasts a `forget`."""
    last = {(hash_of_id(each.run), each.replica): each for each in writes}
    db.change(
        "DELETE FROM watches WHERE (run, replica) IN (SELECT run, replica FROM ROWS(run, replica))",
        [key for key, write in last.items() if isinstance(write, Unwatch)],
    )
    db.change(
        """INSERT INTO watches (run, replica, every_commit) ROWS
        ON CONFLICT (run, replica) DO UPDATE SET every_commit = excluded.every_commit""",
        [(*key, int(write.every_commit)) for key, write in last.items() if isinstance(write, Watch)],
    )


def notify_watchers(db: Database, ended: Mapping[str, bool]) -> None:
    """`ended` has each run that this transaction changes, and whether that is its end."""
    runs = {hash_of_id(run): run for run in ended}
    rows = db.select("run, replica, every_commit", "watches WHERE run IN (ROWS)", [(each,) for each in runs])
    watches = ((runs[digest], to, every) for digest, to, every in rows)
    notify(db, [Notify(to, PROGRESS, (run, ended[run])) for run, to, every in watches if every or ended[run]])
