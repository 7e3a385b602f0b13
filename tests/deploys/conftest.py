from tests.journal.conftest import database, folder  # noqa: F401
