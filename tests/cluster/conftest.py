import pytest

from tests.support.cli import Project
from tests.support.postgres import postgres_server
from tests.support.ray import ray_cluster


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def nodes():
    with ray_cluster() as cluster:
        yield cluster


@pytest.fixture
def ray(nodes):
    nodes.mend()
    return nodes


@pytest.fixture(scope="module")
def postgres():
    with postgres_server() as server:
        yield server


@pytest.fixture
def database(postgres):
    postgres.start()
    return postgres.new_database()
