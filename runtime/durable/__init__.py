"""Durable processes: supervised actors with a journal stream and a bounded mailbox that survive `kill -9`.

Nothing here knows of models. A program is a subclass of `ProcessActor`, and acts through its `Context`.
"""

from runtime.durable._actor import Coordinator, Letter, ProcessActor
from runtime.durable._context import Children, Context, Wait
from runtime.durable._directory import Directory
from runtime.durable._entries import Answer, Crashed, Entry, InboxRead, Question, Received, Resumed, State
from runtime.durable._environment import Environment
from runtime.durable._process import MAILBOX, Halted, Owner, Process
from runtime.durable._run import Holder, Noted, Run, RunState, replay, unreadable
from runtime.durable._session import elsewhere
from runtime.durable._store import Store
from runtime.durable._waker import marked_sessions, work_spec

__all__ = [
    "MAILBOX", "Answer", "Children", "Context", "Coordinator", "Crashed", "Directory", "Entry", "Environment", "Halted",
    "Holder", "InboxRead", "Letter", "Noted",
    "Owner", "Process", "ProcessActor", "Question", "Received", "Resumed", "Run",
    "RunState", "State", "Store", "Wait", "elsewhere", "marked_sessions", "replay", "unreadable", "work_spec",
]  # fmt: skip
