import os
import signal

import pytest
import structlog
from hypothesis import HealthCheck, settings

pytest_plugins = ["tests.support.fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A shell starts background jobs with SIGINT ignored, and the commands that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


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
