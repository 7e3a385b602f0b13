"""Replicas: the runtimes that share one journal. They meet only there, and none of them leads.

    cancel = replicas.calls.routed("cancel", cancel_here)
    await cancel(id)  # here, or in the replica that has the run's session

A runtime that has its journal to itself has these objects too. It has no others, and they write nothing.
"""

from runtime.replicas._calls import Elsewhere, Remote, replica_lost
from runtime.replicas._members import Replica, new_name
from runtime.replicas._replicas import Replicas

__all__ = ["Elsewhere", "Remote", "Replica", "Replicas", "new_name", "replica_lost"]
