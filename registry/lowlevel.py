"""What the other packages of beamtree are built on. Unlike `registry` itself, it may change between releases."""

from actors.lowlevel import Node
from registry._registry import Registry
from registry._snapshots import label_of
from registry._table import Table

__all__ = ["label_of", "node_of", "table_of"]


def node_of(registry: Registry) -> Node:
    return registry._node


def table_of(registry: Registry) -> Table:
    return registry._table
