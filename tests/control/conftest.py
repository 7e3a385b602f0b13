import pytest

from tests.control.harness import serving


@pytest.fixture
async def live(tmp_path):
    async with serving(tmp_path / "state") as running:
        yield running
