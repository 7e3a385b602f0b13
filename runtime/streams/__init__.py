"""A run's events from any point on, for a reader that may leave and come back.

Events are not stored. `Timeline` derives them from the run's entries, whether those were committed last week or just
now, and an event's number is its entry's. Only the text of a reply under way comes from memory, and it has no number.
"""

from runtime.streams._follow import Entries, entries_from, events_since, follow
from runtime.streams._reader import EventReader
from runtime.streams._relay import Relay
from runtime.streams._timeline import in_order, number_of

__all__ = ["Entries", "EventReader", "Relay", "entries_from", "events_since", "follow", "in_order", "number_of"]
