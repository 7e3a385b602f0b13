"""The same runtime on many cores and machines, on Ray.

    async with open_cluster(config, state_dir) as (cluster, operations):
        await operations.perform(Submit("Sort ticket 7.", role="triage"))

The head is a Runtime that takes no sessions. It supervises a `WorkerProxy` for each worker, places sessions, and holds
the providers' limits, the day's budget, and the journal if that is SQLite. A worker is a Ray actor that hosts a
Runtime. Between the two is a `Link`, which gathers calls both ways into batches, and `_exchange` carries those.

The head and each worker are replicas. That is how requests find a session's owner, and how one head backs up another.
"""

from runtime.cluster._open import open_cluster

__all__ = ["open_cluster"]
