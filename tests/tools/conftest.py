import sys

import pytest

from tests.tools.harness import running


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture
async def bench(tmp_path):
    async with running(search_path=tmp_path) as bench:
        yield bench
