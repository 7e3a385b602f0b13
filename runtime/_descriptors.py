"""The process's limit on open files, for whoever owns the process to raise."""

import resource
from contextlib import suppress

_MOST_DESCRIPTORS = 65_536


def allow_many_sockets() -> None:
    """Each model call in flight holds one, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MOST_DESCRIPTORS if hard == resource.RLIM_INFINITY else min(hard, _MOST_DESCRIPTORS)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
