from tests.journal.conftest import database, folder, postgres  # noqa: F401
