"""The journal's format. To change it, add a migration; never edit one that has been released."""

from __future__ import annotations

from runtime.errors import UsageError
from runtime.journal._database import Database

# MIGRATIONS[n] takes format n to n + 1. Each database fills in its own {text} and {serial}.
MIGRATIONS: tuple[tuple[str, ...], ...] = (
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


def migrate(db: Database, version: int) -> None:
    """Bring a journal from `version` (0 if it is new) to the current format, in the caller's transaction."""
    if version < len(MIGRATIONS):
        for migration in MIGRATIONS[version:]:
            for statement in migration:
                db.execute(statement.format_map(db.TYPES))
        db.execute("UPDATE journal_format SET version = ?", len(MIGRATIONS))
