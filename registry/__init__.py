"""Names for actors: `Key(session, role, index)`, and a registry to find, reach and inspect their holders.

total = await registry.via(Key("s1", "counter", 0), Counter).call(Counter.add, 2)
"""

from registry._inspection import Inspection
from registry._key import Key
from registry._registry import KeyTaken, Registry
from registry._snapshots import Snapshot
from registry._via import Via
from registry._watching import Crash, Handled

__all__ = ["Crash", "Handled", "Inspection", "Key", "KeyTaken", "Registry", "Snapshot", "Via"]
