"""Retries and forks: new runs that begin with a copy of part of a finished run's streams.

The copy is in the commit that accepts the new run, which then resumes as any run does after a crash. All that is
decided here is which entries to leave out: `_retry` does that for a retry, and `_fork` for a fork.
"""

from runtime.reruns._start import fork, retry

__all__ = ["fork", "retry"]
