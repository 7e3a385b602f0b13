"""The whole product, while its disk is full, read-only or damaged."""

import ctypes
import resource
from contextlib import contextmanager

import pytest

from tests.support.faultline import answer
from tests.support.waiting import until_blocking

JOURNAL = "_runtime/_journal/0"


def submit(desk, id, role="holder"):
    return desk.run("run", id, "--role", role, "--id", id, "--detach")


def hold_a_run(desk):
    assert submit(desk, "held").status == 0
    until_blocking(desk.effects)


def trouble(desk):
    return next(actor["trouble"] for actor in desk.run("dump", "--json").json["actors"] if actor["key"] == JOURNAL)


def assert_nothing_was_lost(desk):
    assert desk.run("run", "held", "--id", "held").out == answer("held") + "\n"
    assert desk.run("show", "refused").status == 2
    assert desk.run("run", "later", "--role", "plain").out == answer("later") + "\n"
    assert desk.effects() == {("held", "holder"): 1}
    assert desk.service.stats()["requests"] == 3


@contextmanager
def no_room(daemon):
    earlier = resource.prlimit(daemon.popen.pid, resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
    yield
    if daemon.popen.poll() is None:
        resource.prlimit(daemon.popen.pid, resource.RLIMIT_FSIZE, earlier)


@contextmanager
def read_only(folder):
    modes = {path: path.stat().st_mode for path in (folder, *folder.glob("journal*"), folder / "lock")}
    for path, mode in modes.items():
        path.chmod(mode & 0o555)
    try:
        yield
    finally:
        for path in filter(lambda path: path.exists(), modes):
            path.chmod(modes[path])


def obey_file_modes():
    """Even as root. Anyone else is refused this, and obeys them anyway."""
    pr_capbset_drop, cap_dac_override = 24, 1
    ctypes.CDLL(None).prctl(pr_capbset_drop, cap_dac_override, 0, 0, 0)


@pytest.mark.slow
def test_on_a_full_disk_new_work_is_refused_and_accepted_work_goes_on_once_there_is_room(desk):
    with desk.daemon() as daemon:
        hold_a_run(desk)
        with no_room(daemon):
            refused = submit(desk, "refused")
            assert (refused.status, "free space" in refused.err) == (1, True)
            desk.write("go", "")
            until_blocking(lambda: "the journal" in desk.run("dump", "--role", "holder").out)
            assert "free space" in trouble(desk)
            assert desk.run("show", "held", "--json").json["status"] == "running"
        until_blocking(lambda: not trouble(desk))
        assert_nothing_was_lost(desk)


@pytest.mark.slow
def test_a_daemon_that_is_stopped_on_a_full_disk_exits_and_the_next_repeats_no_effect(desk):
    desk.config.write_text(desk.config.read_text().replace("[runtime]", "[runtime]\ndrain = 0.1"))
    with desk.daemon() as daemon:
        hold_a_run(desk)
        with no_room(daemon):
            desk.write("go", "")
            until_blocking(lambda: trouble(desk))
            daemon.popen.terminate()
            assert daemon.wait().status == 0
    with desk.daemon():
        assert_nothing_was_lost(desk)


@pytest.mark.slow
def test_in_a_read_only_folder_new_work_is_refused_and_accepted_work_goes_on_once_it_is_writable(desk):
    with desk.daemon(preexec_fn=obey_file_modes):
        hold_a_run(desk)
        with read_only(desk.state_dir):
            assert desk.run("kill", JOURNAL).status == 0  # files that are open stay writable
            refused = submit(desk, "refused")
            assert (refused.status, "are writable" in refused.err) == (1, True)
            desk.write("go", "")
            until_blocking(lambda: "the journal" in desk.run("dump", "--role", "holder").out)
        until_blocking(lambda: not trouble(desk))
        assert_nothing_was_lost(desk)


@pytest.mark.slow
def test_a_daemon_does_not_start_in_a_read_only_folder_and_says_why(desk):
    assert desk.run("run", "Count.", "--role", "census").status == 0
    with read_only(desk.state_dir), desk.start(preexec_fn=obey_file_modes) as daemon:
        ended = daemon.wait()
    assert ended.status == 2
    assert f"cannot write to the state folder {desk.state_dir}: Permission denied" in ended.err


@pytest.mark.slow
def test_every_command_names_a_corrupt_journal_and_none_changes_it(desk):
    assert desk.run("run", "Count.", "--role", "census", "--id", "old").status == 0
    journal = desk.state_dir / "journal.sqlite3"
    journal.write_bytes(damaged := journal.read_bytes()[:5000])
    desk.write("tasks.txt", "One task.\n")
    commands = [("run", "Hello."), ("batch", "tasks.txt"), ("runs",), ("show", "old"), ("dump", "--offline")]
    with desk.start() as daemon:
        endings = [daemon.wait(), *(desk.run(*command) for command in commands)]
    for ended in endings:
        assert (ended.status, ended.err.count("\n")) == (2, 1), ended
        assert f"{journal} is corrupt" in ended.err
    assert journal.read_bytes() == damaged
