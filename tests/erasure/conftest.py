import sqlite3

import pytest

from runtime.journal import _scrubbing
from tests.journal.conftest import database  # noqa: F401


@pytest.fixture(autouse=True)
def without_secure_delete(monkeypatch):
    """Debian builds SQLite with it on, which would hide most of what other builds leave behind."""
    connect = sqlite3.connect

    def plain(*args, **options):
        connection = connect(*args, **options)
        connection.execute("PRAGMA secure_delete = OFF")
        return connection

    monkeypatch.setattr(sqlite3, "connect", plain)


@pytest.fixture
def large(monkeypatch):
    """Has any journal scrubbed as a large one is."""
    monkeypatch.setattr(_scrubbing, "_IN_PLACE_BYTES", 0)


@pytest.fixture(params=["small", "large"])
def any_size(request):
    if request.param == "large":
        request.getfixturevalue("large")
