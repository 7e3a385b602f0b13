import json

import pytest

from tests.support.cli import Project
from tests.support.media import pdf, png
from tests.support.waiting import until_blocking

CODE = """
from runtime import Context, ToolContext

async def sizes(task, ctx):
    return " ".join([f"{each.name}:{len((await ctx.load(each)).data)}" for each in ctx.attachments])

async def later(task: str, ctx: Context):
    await ctx.receive("more")
    return await ctx.ask("sizes", task)
"""
ROLES = '[roles]\nsizes.body = "desk:sizes"\nlater.body = "desk:later"'
SHOT, BILL = f"shot.png:{len(png())}", f"bill.pdf:{pdf().size}"


@pytest.fixture
def desk(tmp_path, service):
    project = Project(tmp_path)
    project.write("desk.py", CODE)
    project.configure(service, ROLES)
    (tmp_path / "shot.png").write_bytes(png())
    (tmp_path / "bill.pdf").write_bytes(pdf().data)
    return project


def test_run_attaches_files_and_names_one_that_it_cannot(desk, tmp_path):
    attach = ["--attach", tmp_path / "shot.png", "--attach", tmp_path / "bill.pdf"]
    assert desk.run("run", "Look", "--role", "sizes", *attach).out.strip() == f"{SHOT} {BILL}"
    for name, words in ("desk.py", "cannot be attached"), ("none.png", "No such file"):
        finished = desk.run("run", "Look", "--attach", tmp_path / name)
        assert (finished.status, finished.err.count("\n")) == (2, 1)
        assert words in finished.err


def test_a_batch_line_names_its_own_and_is_run_again_once_they_change(desk, tmp_path):
    lines = [{"task": "a"}, *({"task": "b", "attachments": each} for each in (["bill.pdf"], ["none.png"], [], [1]))]
    (tmp_path / "tasks").write_text("\n".join(map(json.dumps, lines)))
    command = "batch", tmp_path / "tasks", "--role", "sizes", "--attach", tmp_path / "shot.png"
    first = desk.run(*command).json_lines
    outcomes = [each["error"]["kind"] if each["error"] else each["output"] for each in first]
    assert outcomes == [SHOT, BILL, "bad_attachment", "", SHOT]
    (tmp_path / "shot.png").write_bytes(png("another"))
    assert [a["id"] == b["id"] for a, b in zip(first[:2], desk.run(*command).json_lines, strict=False)] == [False, True]


def test_a_batch_lines_own_data_is_still_ignored(desk, tmp_path):
    data = [{"attachments": [{"name": "a.xlsx"}]}, {"attachments": 2}, {"has_attachments": True}, {"count": 3}]
    (tmp_path / "tasks").write_text("\n".join(json.dumps({"task": "a", **each}) for each in data))
    finished = desk.run("batch", tmp_path / "tasks", "--role", "sizes")
    assert [each["status"] for each in finished.json_lines] == ["completed"] * 4
    assert finished.err.count("is ignored") == 3


def test_show_lists_them(desk, tmp_path):
    desk.run("run", "Look", "--role", "sizes", "--id", "r", "--attach", tmp_path / "shot.png")
    listed = f"shot.png (image/png, {len(png())} bytes)"
    assert f"attached: {listed}" in desk.run("show", "r").out
    assert f"- {listed}" in desk.run("show", "r", "--markdown").out


@pytest.mark.slow
def test_the_daemon_takes_the_most_that_the_limits_allow_and_keeps_it_through_a_kill(desk, tmp_path):
    (tmp_path / "large.png").write_bytes(png().ljust(20_000_000))
    with desk.daemon() as daemon:
        started = desk.run(
            "run", "Look", "--role", "later", "--id", "r", "--detach", "--attach", tmp_path / "large.png"
        )
        assert started.status == 0, started.err
        daemon.popen.kill()
        daemon.popen.wait()
    with desk.daemon():
        send = "send", "yes", "--run", "r", "--topic", "more", "--id", "m", "--attach", tmp_path / "bill.pdf"
        until_blocking(lambda: desk.run(*send).status == 0)
        assert desk.run("run", "Look", "--id", "r").out.strip() == f"large.png:20000000 {BILL}"
