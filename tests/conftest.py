import compileall
import gc
import os
import signal
import sys

import pytest
import structlog
from hypothesis import HealthCheck, settings

_DONT_WRITE_BYTECODE, sys.dont_write_bytecode = sys.dont_write_bytecode, False  # until the tests are collected

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """Containers often forbid writing .pyc files, and each process that a test starts would then compile beamtree."""
    if not hasattr(config, "workerinput"):
        for folder in ("actors", "registry", "supervisors", "runtime", "tests/support"):
            compileall.compile_dir(config.rootpath / folder, quiet=2)


def pytest_xdist_auto_num_workers():
    """One more than there are cores, since tests also wait for disks and for other processes."""
    return (os.cpu_count() or 1) + 1


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()
        sys.dont_write_bytecode = _DONT_WRITE_BYTECODE


@pytest.fixture(autouse=True, scope="module")
def older_objects_frozen():
    """The SDKs' classes and the collected tests live to the end, so no garbage collection needs to walk them."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def no_real_providers():
    """No test may reach a hosted model, a collector or the user's own daemon through the environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.startswith(("OPENAI_", "ANTHROPIC_", "BEAMTREE_", "OTEL_", "OLLAMA_")):
                patch.delenv(name)
        yield


@pytest.fixture(autouse=True)
def unconfigured_logging():
    """`capture_logs` leaves structlog configured, and the next test would then log to stdout."""
    yield
    structlog.reset_defaults()
