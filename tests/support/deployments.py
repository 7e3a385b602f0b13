"""One suite over both deployments: a single process, and a head with two workers.

A test that uses the fixture `deployment` runs once for each, unless it is marked `one_process`. It gets its runtime
from `deployed`, which takes the arguments of `Runtime`.
"""

from contextlib import contextmanager

from runtime import Runtime

_class = Runtime


def deployed(*args, **options):
    return _class(*args, **options)


@contextmanager
def deploying(runtime_class):
    global _class
    _class = runtime_class
    try:
        yield
    finally:
        _class = Runtime
