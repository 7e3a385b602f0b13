"""Fixtures that start the fake model service and PostgreSQL, and the one that runs a test on each deployment."""

import inspect

import pytest

from runtime import Runtime
from runtime.testing import virtual_time
from tests.support.deployments import deploying
from tests.support.faultline import Faultline
from tests.support.faults import NOON
from tests.support.forks import forking
from tests.support.postgres import postgres_server


@pytest.fixture(autouse=True, scope="session")
def _forking():
    with forking():
        yield


@pytest.fixture
def faultline():
    """A fresh service with no faults, which records the requests that it receives."""
    with Faultline(record=5000) as service:
        yield service


@pytest.fixture
def second_faultline():
    """Another, for fallbacks."""
    with Faultline(record=5000) as service:
        yield service


@pytest.fixture(scope="session")
def _postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def postgres(_postgres):
    """The server that the tests share. It is running, even if the last test stopped it."""
    _postgres.start()
    return _postgres


@pytest.fixture
async def _on_virtual_time():
    with virtual_time(NOON):
        yield


def pytest_itemcollected(item):
    if item.get_closest_marker("virtual_time") and inspect.iscoroutinefunction(item.function):
        item.fixturenames = ["_on_virtual_time", *item.fixturenames]


def pytest_generate_tests(metafunc):
    if "deployment" in metafunc.fixturenames and not metafunc.definition.get_closest_marker("one_process"):
        metafunc.parametrize("deployment", ["process", pytest.param("workers", marks=pytest.mark.ray)], indirect=True)


@pytest.fixture(scope="session")
def runtime_on_workers():
    from tests.support.workers import OnWorkers, reusing_workers

    with reusing_workers():
        yield OnWorkers


@pytest.fixture
def deployment(request):
    """Decides what `deployed` gives, and is its name."""
    name = getattr(request, "param", "process")
    with deploying(request.getfixturevalue("runtime_on_workers") if name == "workers" else Runtime):
        yield name
