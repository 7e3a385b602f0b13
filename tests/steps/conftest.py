from tests.journal.conftest import database, postgres  # noqa: F401
