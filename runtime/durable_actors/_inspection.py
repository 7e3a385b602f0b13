"""What `inspect` and an offline dump show of a durable actor. It all comes from the journal."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from runtime.agents import fold_run
from runtime.durable_actors._records import ActorMessage, ActorRecords
from runtime.journal import Entry

_LONGEST_SHOWN, _MESSAGES_SHOWN = 200, 100
_LAST_SHOWN_MOMENT = 1e11


def contents_of(entries: Iterable[Entry], values: bool) -> dict[str, Any]:
    """Its "state", "messages", "timers" and "dead_letters". Without `values`, only their types."""
    records = ActorRecords(fold_run(entries)[0].notes)

    def shown(value: object) -> str:
        text = json.dumps(value, ensure_ascii=False) if values else f"<{type(value).__name__}>"
        return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}... ({len(text):,} characters)"

    def arguments(message: ActorMessage) -> list[str]:
        return [shown(json.loads(each)) for each in message.args]

    def call(message: ActorMessage, at: float) -> str:
        moment = datetime.fromtimestamp(min(at, _LAST_SHOWN_MOMENT), UTC)
        return f"{message.handler}({', '.join(arguments(message))}) at {moment:%Y-%m-%d %H:%M:%S} UTC"

    state = json.loads(records.state[""].data) if records.state else {}
    return {
        "state": {name: shown(x) for name, x in (state if isinstance(state, dict) else {"root": state}).items()},
        "messages": [
            {"kind": "call" if each.waits else "cast", "handler": each.handler, "args": arguments(each), "caller": None}
            for each in list(records.mailbox.values())[:_MESSAGES_SHOWN]
        ],
        "timers": [call(each.message, each.due) for each in sorted(records.timers.values(), key=lambda x: x.due)],
        "dead_letters": [f"{call(each.message, each.at)}: {each.reason}" for each in records.dead_letters.values()],
    }


def facts_of(notes: Mapping[str, Any]) -> dict[str, object]:
    """For its row in a dump, from the notes in its run's report."""
    tables = ActorRecords({})
    mailbox, outbox = (
        [value for name, value in notes.items() if value and name.startswith(table.prefix)]
        for table in (tables.mailbox, tables.outbox)
    )
    if mailbox:
        return {"type": "DurableActor", "mailbox": len(mailbox), "handler": mailbox[0].get("handler")}
    sending = {"status": "sending", "waiting_on": f"room at {outbox[0].get('to')}"} if outbox else {}
    return {"type": "DurableActor", "mailbox": 0, "status": "idle", "waiting_on": None, **sending}
