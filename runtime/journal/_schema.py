"""The journal's format. To change it, add a migration; never edit one that has been released."""

from __future__ import annotations

from collections.abc import Callable

from runtime.errors import UsageError
from runtime.journal._blobs import move_outputs_to_blobs
from runtime.journal._database import Database

# MIGRATIONS[n] takes format n to n + 1. Each database fills in its own TYPES, such as {text}.
MIGRATIONS: tuple[tuple[str | Callable[[Database], None], ...], ...] = (
    (
        "CREATE TABLE journal_format (version INTEGER NOT NULL)",
        "INSERT INTO journal_format VALUES (0)",
        """CREATE TABLE runs (
            n {serial}, id {text} NOT NULL UNIQUE, session {text} NOT NULL, status TEXT NOT NULL,
            accepted_at DOUBLE PRECISION NOT NULL, finished_at DOUBLE PRECISION, request TEXT NOT NULL, result TEXT)""",
        "CREATE INDEX runs_by_session ON runs (session, finished_at)",
        "CREATE INDEX runs_by_end ON runs (finished_at)",
        """CREATE TABLE entries (
            run {text} NOT NULL REFERENCES runs (id) ON DELETE CASCADE, task {text} NOT NULL, seq BIGINT NOT NULL,
            at DOUBLE PRECISION NOT NULL, data TEXT NOT NULL, PRIMARY KEY (run, task, seq))""",
        """CREATE TABLE sessions (
            session {text} NOT NULL PRIMARY KEY, owner {text}, epoch BIGINT NOT NULL,
            expires_at DOUBLE PRECISION NOT NULL, used_at DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX sessions_by_owner ON sessions (owner) WHERE owner IS NOT NULL",
        "CREATE INDEX sessions_by_use ON sessions (used_at)",
        """CREATE TABLE session_values (
            session {text} NOT NULL, name {text} NOT NULL, amount DOUBLE PRECISION, value TEXT,
            PRIMARY KEY (session, name))""",
        """CREATE TABLE receipts (
            client {text} NOT NULL PRIMARY KEY, batch BIGINT NOT NULL, at DOUBLE PRECISION NOT NULL, failures TEXT)""",
    ),
    (
        # Parked runs. `wake_at` joins the two indexes that runs had, so an unparked run pays for no new one.
        "ALTER TABLE runs ADD COLUMN wake_at DOUBLE PRECISION NOT NULL DEFAULT -1",
        "DROP INDEX runs_by_session",
        "CREATE INDEX runs_by_session ON runs (session, finished_at, wake_at)",
        "DROP INDEX runs_by_end",
        "CREATE INDEX runs_by_end ON runs (finished_at, wake_at)",
        """CREATE TABLE waiters (
            n {serial}, run {text} NOT NULL REFERENCES runs (id) ON DELETE CASCADE, session {text} NOT NULL,
            key {text} NOT NULL, role {text} NOT NULL, since DOUBLE PRECISION, data TEXT NOT NULL)""",
        "CREATE INDEX waiters_by_run ON waiters (run, n)",
        "CREATE INDEX waiters_by_session ON waiters (session, n)",
        "CREATE INDEX waiters_by_key ON waiters (key, n)",
        "CREATE INDEX waiters_asking ON waiters (since) WHERE since IS NOT NULL",
        "ALTER TABLE sessions ADD COLUMN pinned INTEGER NOT NULL DEFAULT 0",
        "DROP INDEX sessions_by_use",
        "CREATE INDEX sessions_by_use ON sessions (used_at) WHERE pinned = 0",
        # Ids that stay taken. `chosen_id` is NULL for a run of format 1.
        "ALTER TABLE runs ADD COLUMN chosen_id INTEGER",
        """CREATE TABLE evictions (
            hash {text} NOT NULL PRIMARY KEY, status TEXT NOT NULL, finished_at DOUBLE PRECISION NOT NULL) {by_key}""",
        "CREATE INDEX evictions_by_end ON evictions (finished_at)",
        # Blobs, which belong to runs or to a session's conversation.
        "CREATE TABLE blobs (n {serial}, hash {text} NOT NULL UNIQUE, data {bytes} NOT NULL)",
        """CREATE TABLE run_blobs (
            run {text} NOT NULL REFERENCES runs (id) ON DELETE CASCADE, name {text} NOT NULL, blob BIGINT NOT NULL,
            PRIMARY KEY (run, name)) {by_key}""",
        "CREATE INDEX run_blobs_by_blob ON run_blobs (blob)",
        """CREATE TABLE session_blobs (
            session {text} NOT NULL REFERENCES sessions (session) ON DELETE CASCADE, name {text} NOT NULL,
            blob BIGINT NOT NULL, PRIMARY KEY (session, name)) {by_key}""",
        "CREATE INDEX session_blobs_by_blob ON session_blobs (blob)",
        # Messages, in order of `n`. `state` is "unread", "read" or "dead". A recipient need not belong to a run.
        """CREATE TABLE messages (
            n {serial}, session {text} NOT NULL, recipient {text} NOT NULL, id {text},
            run {text} REFERENCES runs (id) ON DELETE CASCADE, state TEXT NOT NULL, at DOUBLE PRECISION NOT NULL,
            deliver_at DOUBLE PRECISION, attempts INTEGER NOT NULL DEFAULT 0, topic {text}, error TEXT, body TEXT,
            UNIQUE (session, recipient, id))""",
        "CREATE INDEX messages_by_run ON messages (run, at)",
        "CREATE INDEX messages_unread ON messages (session, recipient, n) WHERE state = 'unread'",
        "CREATE INDEX messages_by_time ON messages (deliver_at) WHERE state = 'unread'",
        # Lineage (`origin_kind` is "retry" or "fork"), and what runs are searched by (`target` is a role or a team).
        # These indexes hold only the runs that have a value.
        "ALTER TABLE runs ADD COLUMN origin_run {text}",
        "ALTER TABLE runs ADD COLUMN origin_step TEXT",
        "ALTER TABLE runs ADD COLUMN origin_kind TEXT",
        "ALTER TABLE runs ADD COLUMN account {text}",
        "ALTER TABLE runs ADD COLUMN target {text}",
        "ALTER TABLE runs ADD COLUMN error_kind {text}",
        "CREATE INDEX runs_by_origin ON runs (origin_run) WHERE origin_run IS NOT NULL",
        "CREATE INDEX runs_by_account ON runs (account, n) WHERE account IS NOT NULL",
        "CREATE INDEX runs_by_target ON runs (target, n) WHERE target IS NOT NULL",
        "CREATE INDEX runs_by_error ON runs (error_kind, n) WHERE error_kind IS NOT NULL",
        # Replicas. All of it is temporary: a replica's rows go soon after it does.
        """CREATE TABLE replicas (
            name {text} NOT NULL PRIMARY KEY, expires_at DOUBLE PRECISION NOT NULL, facts TEXT NOT NULL) {by_key}""",
        "CREATE TABLE mail (n {serial}, recipient {text} NOT NULL, id {text} NOT NULL, body TEXT NOT NULL)",
        "CREATE INDEX mail_by_recipient ON mail (recipient, id)",
        """CREATE TABLE watches (
            run {text} NOT NULL, replica {text} NOT NULL, every_commit INTEGER NOT NULL,
            PRIMARY KEY (run, replica)) {by_key}""",
        """CREATE TABLE reservations (
            n {serial}, id {text} NOT NULL, budget {text} NOT NULL, replica {text} NOT NULL, state TEXT NOT NULL,
            steps DOUBLE PRECISION NOT NULL, tokens DOUBLE PRECISION NOT NULL, cost DOUBLE PRECISION NOT NULL)""",
        "CREATE INDEX reservations_by_id ON reservations (id)",
        "CREATE INDEX reservations_by_budget ON reservations (budget)",
        # Every write of format 1 names one of these, so an older process that connects again can change nothing.
        "ALTER TABLE receipts RENAME COLUMN batch TO last_batch",
        "ALTER TABLE sessions RENAME COLUMN used_at TO last_used_at",
        move_outputs_to_blobs,
    ),
)


def stored_format(db: Database) -> int:
    """The format of an existing journal. Raises UsageError if it is newer than this program's."""
    [[version]] = db.query("SELECT max(version) FROM journal_format")
    if version > len(MIGRATIONS):
        raise UsageError(
            "journal_too_new",
            f"the journal {db.name} has format {version}, and this beamtree reads up to {len(MIGRATIONS)}; "
            "upgrade beamtree, or give this one a journal of its own",
        )
    return int(version)


def current_format() -> int:
    return len(MIGRATIONS)


def migrate(db: Database, version: int) -> None:
    """Bring a journal from `version` (0 if it is new) to the current format, in the caller's transaction."""
    if version < len(MIGRATIONS):
        for migration in MIGRATIONS[version:]:
            for step in migration:
                if isinstance(step, str):
                    db.execute(step.format_map(db.TYPES))
                else:
                    step(db)
        db.execute("UPDATE journal_format SET version = ?", len(MIGRATIONS))
    db.format = len(MIGRATIONS)
