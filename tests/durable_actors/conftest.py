import pytest

from runtime.testing import ScriptedModel
from tests.durable_actors import shop
from tests.support.faults import virtual_runtime


@pytest.fixture(autouse=True)
def no_effects_yet():
    shop.effects.clear()
    shop.failures_left.clear()


@pytest.fixture
def start(tmp_path):
    """Makes a runtime on virtual time. Each one has the same state folder."""

    def runtime(**options):
        model = ScriptedModel(lambda request: f"about {request.messages[-1].text}")
        return virtual_runtime(**{"state_dir": tmp_path, "actors": shop.ACTORS, "model": model, **options})

    return runtime
