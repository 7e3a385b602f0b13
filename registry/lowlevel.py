"""What the other packages of beamtree are built on. Unlike `registry` itself, it may change between releases."""

from actors.lowlevel import Node, Process
from registry._key import Key
from registry._registry import Registry
from registry._snapshots import UNNAMED, label_of
from registry._table import Table

__all__ = ["UNNAMED", "label_of", "node_of", "process_at", "table_of"]


def node_of(registry: Registry) -> Node:
    return registry._node


def table_of(registry: Registry) -> Table:
    return registry._table


def process_at(registry: Registry, key: Key) -> Process | None:
    """Whoever `snapshot(key)` shows: it may be down, or have no key but a stand-in."""
    return registry._find(key)[0]
