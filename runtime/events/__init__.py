"""What happens in a runtime, as typed events on bounded subscriptions.

with bus.subscribe(run=run_id, types=["text"]) as events:
    async for event in events:
        print(event.data["text"], end="")
"""

from runtime.events._bus import EventBus, known_types
from runtime.events._event import EVENT_TYPES, Event, EventType
from runtime.events._inlet import Inlet
from runtime.events._progress import Change, Draft, Progress
from runtime.events._subscription import DropStrategy, Subscription

__all__ = [
    "EVENT_TYPES",
    "Change",
    "Draft",
    "DropStrategy",
    "Event",
    "EventBus",
    "EventType",
    "Inlet",
    "Progress",
    "Subscription",
    "known_types",
]
