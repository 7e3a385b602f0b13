"""Formats, settings, and reading a journal from outside."""

import pydantic
import pytest

from runtime.errors import UsageError
from runtime.journal import Accept, Append, JournalSettings, Put, _schema, read_journal
from tests.journal.rig import refused, running


async def test_an_older_format_is_migrated_and_a_newer_one_refused(durable, monkeypatch):
    async with running(durable) as rig:
        await rig.journal.commit(None, Accept("r", "s", "kept"))
    with monkeypatch.context() as newer:
        newer.setattr(_schema, "MIGRATIONS", (*_schema.MIGRATIONS, ("UPDATE runs SET request = request || '!'",)))
        for _ in range(2):
            async with running(durable) as rig:
                assert (await rig.journal.run("r")).request == "kept!"
    with refused("journal_too_new", "has format 3.*upgrade beamtree"):
        async with running(durable):
            pass


async def test_a_migration_that_fails_changes_nothing(durable, monkeypatch):
    async with running(durable) as rig:
        await rig.journal.commit(None, Accept("r", "s", "kept"))
    with monkeypatch.context() as newer:
        newer.setattr(_schema, "MIGRATIONS", (*_schema.MIGRATIONS, ("DELETE FROM runs", "DROP TABLE missing")))
        with pytest.raises(UsageError, match="missing"):
            async with running(durable):
                pass
    async with running(durable) as rig:
        assert (await rig.journal.run("r")).request == "kept"


async def test_a_journal_can_be_read_beside_its_runtime_and_after_it(durable):
    async def read():
        with read_journal(durable.settings(), durable.folder) as reader:
            assert (await reader.runs(unfinished=True))[0].request == (await reader.run("r")).request == "request"
            return (await reader.entries("r"))[0].data, await reader.values("s")

    with refused("no_journal", "there is no journal"):
        await read()
    async with running(durable) as rig:
        await rig.journal.commit(None, Accept("r", "s", "request"), Append("r", "t", 0, "step"), Put("s", "x", "1"))
        assert await read() == ("step", {"x": "1"})
    assert await read() == ("step", {"x": "1"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"url": "mysql://me:hunter2@localhost/db"}, "must start with postgresql://"),
        ({"url": "postgresql://me:hunter2@/db", "url_env": "URL"}, "keep one"),
        ({"url_env": "postgresql://me:hunter2@/db"}, "name of an environment variable"),
        ({"max_size": 500}, "such as"),
        ({"max_age": 0}, "greater than 0"),
    ],
)
def test_bad_settings_are_refused_without_showing_the_password(given, message):
    with pytest.raises(pydantic.ValidationError, match=message) as raised:
        JournalSettings(**given)
    assert "hunter2" not in str(raised.value)


def test_the_url_may_come_from_a_variable_and_is_never_shown(monkeypatch):
    url = "postgresql://me:hunter2@/db"
    assert "hunter2" not in repr(JournalSettings(url=url))
    monkeypatch.setenv("JOURNAL_URL", f"{url}\r\n")
    assert JournalSettings(url_env="JOURNAL_URL").postgres_url() == url
    monkeypatch.delenv("JOURNAL_URL")
    with refused("bad_config", "JOURNAL_URL is not set"):
        JournalSettings(url_env="JOURNAL_URL").postgres_url()
