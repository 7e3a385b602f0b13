from tests.journal.conftest import database  # noqa: F401
