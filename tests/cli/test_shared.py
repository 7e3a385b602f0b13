"""`run --file`, `files` and `memory`."""

import asyncio
import json
import os
import sqlite3
from contextlib import closing, nullcontext

import pytest

from runtime import Role, Runtime
from runtime.testing import ScriptedModel, tool_call

TEXT = "Café\n\n€5\n"


def give(project, *files, session="s"):
    options = (part for name in files for part in ("--file", name))
    return project.run("run", "go", "--role", "echo", "--session", session, *options)


def store(project, texts):
    """As format 1 did, with paths as the model spelt them."""
    assert give(project).status == 0
    with closing(sqlite3.connect(project.state_dir / "journal.sqlite3")) as db, db:
        rows = [(f"file/{path}", json.dumps(text)) for path, text in texts.items()]
        db.executemany("INSERT INTO session_values (session, name, value) VALUES ('s', ?, ?)", rows)


def contents(folder):
    return {str(each.relative_to(folder)): each.read_text() for each in folder.rglob("*") if each.is_file()}


@pytest.mark.parametrize("where", ["project", "served"])
def test_files_go_in_as_people_save_them_and_come_out(where, request, tmp_path_factory):
    project, elsewhere = request.getfixturevalue(where), tmp_path_factory.mktemp("elsewhere")
    (project.folder / "in").mkdir()
    (project.folder / "in" / "bom.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    (elsewhere / "wide.txt").write_bytes(TEXT.encode("utf-16"))
    ran = project.run("run", "go", "--role", "echo", "--file", "./in/bom.txt", "--file", elsewhere / "wide.txt")
    assert (ran.status, ran.out, "files = true" in ran.err) == (0, "go\n", True)
    session = ran.err.split()[-3]
    assert project.run("files", session).out.split() == ["PATH", "CHARACTERS", "in/bom.txt", "9", "wide.txt", "9"]
    for _ in range(2):
        assert project.run("files", session, "--to", elsewhere / "out").status == 0
    texts = {"in/bom.txt": TEXT, "wide.txt": TEXT}
    assert contents(elsewhere / "out") == project.run("files", session, "--json").json["files"] == texts
    assert "has no files" in project.run("files", "unknown").err


@pytest.mark.parametrize(
    ("data", "why"),
    [(TEXT.encode("cp1252"), "is not UTF-8"), (b"\x89PNG\r\n\x1a\n\0", "not plain text"), (None, "No such file")],
)
def test_a_file_that_is_not_text_is_refused_before_anything_runs(project, data, why):
    if data:
        (project.folder / "f").write_bytes(data)
    ran = give(project, "f")
    assert (ran.status, why in ran.err, project.state_dir.exists()) == (2, True, False)


def test_two_files_that_would_share_a_name_are_refused(project, tmp_path_factory):
    (other := tmp_path_factory.mktemp("other") / "f").write_text("theirs")
    ran = give(project, project.write("f", "ours"), other)
    assert (ran.status, "would both be f" in ran.err) == (2, True)


def test_an_export_stays_in_its_folder_and_loses_no_file(project):
    outside = project.folder / "abs"
    store(project, {"../up": "1", str(outside): "2", "./a.md": "3", "a.md": "4", "d": "5", "d/e": "6", "..": "7"})
    assert project.run("files", "s", "--to", "out").status == 0
    inside = {"up": "1", str(outside)[1:]: "2", "a~2.md": "3", "a.md": "4", "d~2": "5", "d/e": "6", "unnamed": "7"}
    assert contents(project.folder / "out") == inside
    assert (outside.exists(), (project.folder / "up").exists()) == (False, False)


def test_an_export_writes_through_no_link_and_names_what_it_left_out(project):
    (out := project.folder / "out").mkdir()
    (private := project.folder / "private").mkdir()
    (private / "key").write_text("secret")
    (out / "folder").symlink_to(private)
    (out / "file").symlink_to(private / "key")
    (out / "dangling").symlink_to(private / "new")
    os.link(private / "key", out / "hard")
    refused = ["folder/key", "folder/sub/new", "file", "dangling", "é" * 200]
    store(project, dict.fromkeys([*refused, "hard", "\x1b[2Jfine"], "the model's"))
    ran = project.run("files", "s", "--to", "out")
    assert (ran.status, sorted(line.split()[1] for line in ran.err.splitlines())) == (1, sorted(refused))
    assert (list(private.iterdir()), contents(private)) == ([private / "key"], {"key": "secret"})
    assert (ran.out, (out / "hard").read_text()) == ("out/\\x1b[2Jfine\nout/hard\n", "the model's")


@pytest.mark.slow
def test_an_ascii_locale_does_not_keep_a_file_in(project):
    store(project, {"café.md": TEXT})
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    with project.start("files", "s", "--to", "out", env=ascii_only) as command:
        assert (command.wait().status, contents(project.folder / "out")) == (0, {"café.md": TEXT})


@pytest.mark.parametrize("daemon", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_notes_are_listed_and_deleted(project, daemon):
    async def learn():
        model = ScriptedModel([*(tool_call("remember", note=note) for note in ("wrong", "a\n\x1b[2J")), "ok"] * 2)
        roles = {"all": Role(memory=True), "own": Role(memory="session")}
        async with Runtime(state_dir=project.state_dir, model=model, roles=roles) as rt:
            for role in roles:
                await rt.ask(role, "Learn.", session="s")

    asyncio.run(learn())
    project.configure(more='[roles]\nall.memory = true\nown.memory = "session"')
    with project.daemon() if daemon else nullcontext():
        for whose in (["all"], ["own", "--session", "s"]):
            wrong, other = project.run("memory", *whose, "--json").json["notes"]
            assert (wrong["text"], project.run("memory", *whose, "--delete", wrong["id"]).status) == ("wrong", 0)
            assert project.run("memory", *whose).out.splitlines()[1:] == [f"{other['id']}  a \\x1b[2J"]
            again = project.run("memory", *whose, "--delete", wrong["id"])
            assert (again.status, "has no note" in again.err) == (2, True)
        assert "add --session" in project.run("memory", "own").err


def test_deleting_a_note_in_a_wrong_state_folder_makes_no_journal(project):
    assert (project.run("memory", "writer", "--delete", "abc").status, project.state_dir.exists()) == (2, False)
