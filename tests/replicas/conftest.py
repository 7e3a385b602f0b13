import pytest

from tests.replicas.rig import fleet_in_memory, fleet_on


@pytest.fixture
def url(postgres):
    return postgres.new_database()


@pytest.fixture(params=["memory", pytest.param("postgres", marks=pytest.mark.postgres)])
def where(request):
    """None for a journal in memory, or else a database's URL."""
    return request.getfixturevalue("url") if request.param == "postgres" else None


@pytest.fixture
async def fleet(where):
    """On both. No lease ends within a test on PostgreSQL, and nothing is found by polling there."""
    async with fleet_on(where, lease=600) if where else fleet_in_memory() as fleet:
        yield fleet


@pytest.fixture
async def virtual_fleet():
    """For tests that wait out a lease."""
    async with fleet_in_memory() as fleet:
        yield fleet
