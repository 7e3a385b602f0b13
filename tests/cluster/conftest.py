import pytest

from tests.support.cli import Project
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


@pytest.fixture
def database(postgres):
    return postgres.new_database()
