import pytest

from tests.journal.rig import Place, running


@pytest.fixture
def database(postgres):
    return Place(None, postgres.new_database())


@pytest.fixture
def folder(tmp_path):
    return Place(tmp_path / "state")


@pytest.fixture(params=["memory", "folder", pytest.param("database", marks=pytest.mark.postgres)])
def place(request):
    return Place(None) if request.param == "memory" else request.getfixturevalue(request.param)


@pytest.fixture(params=["folder", pytest.param("database", marks=pytest.mark.postgres)])
def durable(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
async def rig(place):
    async with running(place) as rig:
        yield rig


@pytest.fixture
def journal(rig):
    return rig.journal
