"""The durable record of runs, their steps and sessions' values, in SQLite or PostgreSQL.

async with open_journal(JournalSettings(), state_dir, registry) as journal, supervise(journal.child_spec(), registry):
    opened = await journal.open_session("s1", owner="me")
    await journal.commit(opened.lease, Accept("r1", "s1", request))
"""

from runtime.journal._accounts import ACCOUNT, session_taken, spending_prefix
from runtime.journal._actor import OwnedJournal
from runtime.journal._batch import Answer, Batch
from runtime.journal._open import open_journal, read_journal, relayed_journal
from runtime.journal._protocol import Journal
from runtime.journal._reader import JournalReader
from runtime.journal._records import (
    ACTOR_RUN,
    NEWEST,
    SENDER_CHARS,
    SENDERS,
    Accept,
    Add,
    Append,
    Delivered,
    Derive,
    Due,
    Entry,
    EraseReceipts,
    EraseRuns,
    EraseSession,
    Finish,
    Found,
    Keep,
    Lease,
    Opened,
    Origin,
    Park,
    Parked,
    Push,
    Put,
    Relative,
    Rewind,
    RunRecord,
    Search,
    Share,
    Swap,
    Unpark,
    Waiter,
    Wake,
    Write,
)
from runtime.journal._settings import JournalSettings

__all__ = [
    "ACCOUNT",
    "ACTOR_RUN",
    "NEWEST",
    "SENDERS",
    "SENDER_CHARS",
    "Accept",
    "Add",
    "Answer",
    "Append",
    "Batch",
    "Delivered",
    "Derive",
    "Due",
    "Entry",
    "EraseReceipts",
    "EraseRuns",
    "EraseSession",
    "Finish",
    "Found",
    "Journal",
    "JournalReader",
    "JournalSettings",
    "Keep",
    "Lease",
    "Opened",
    "Origin",
    "OwnedJournal",
    "Park",
    "Parked",
    "Push",
    "Put",
    "Relative",
    "Rewind",
    "RunRecord",
    "Search",
    "Share",
    "Swap",
    "Unpark",
    "Waiter",
    "Wake",
    "Write",
    "open_journal",
    "read_journal",
    "relayed_journal",
    "session_taken",
    "spending_prefix",
]
