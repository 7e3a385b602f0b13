"""The durable record of runs, their steps and sessions' values."""

from runtime.journal._protocol import Journal
from runtime.journal._records import Accept, Add, Append, Entry, Finish, Lease, Opened, Put, RunRecord, Write
from runtime.journal._settings import JournalSettings

__all__ = [
    "Accept",
    "Add",
    "Append",
    "Entry",
    "Finish",
    "Journal",
    "JournalSettings",
    "Lease",
    "Opened",
    "Put",
    "RunRecord",
    "Write",
]
