import codecs
import json

import pytest

from runtime.cli._batch_file import BatchFile
from runtime.cli._exit import CommandError, Status

TASKS = ["Où est le café?", "Say hello", "日本語で答えて", "Say hello"]
CLEAN = "\n".join(TASKS) + "\n"


@pytest.fixture
def read(tmp_path):
    def read(content, name="tasks.txt", **defaults):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(BatchFile(tmp_path / name, defaults).lines())

    return read


def ids(lines):
    return [line.request["id"] for line in lines]


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_bom_may_begin_with_any_letter(read, encoding):
    assert read("Привет, see the log".encode(encoding))[0].request["task"] == "Привет, see the log"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\r\n").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-16-le"),
        CLEAN.encode("utf-16-be"),
        CLEAN.encode("utf-32"),
        CLEAN.rstrip().encode(),
        ("\n \n" + CLEAN.replace("\n", " \t\n\n\xa0 ")).encode(),
        CLEAN.replace("\n", "\n\ufeff").encode(),
        CLEAN.encode() + b"\x1a",
    ],
)
def test_a_file_as_people_save_it_gives_the_same_runs_as_a_clean_one(read, saved):
    lines = read(saved)
    assert [line.request["task"] for line in lines] == TASKS
    assert ids(lines) == ids(read(CLEAN))


def test_a_legacy_encoding_is_not_guessed_and_fails_only_the_lines_that_need_it(read):
    plain, accented = read("plain\ncafé\n".encode("cp1252"))
    assert (plain.problem, plain.request["task"]) == (None, "plain")
    assert "save the file as UTF-8" in accented.problem


def test_an_id_follows_the_line_and_not_its_position(read):
    before = dict(zip(["a", "b", "a again"], ids(read("a\nb\na\n")), strict=True))
    new, *rest = ids(read("new\nb\na\na\n"))
    assert rest == [before["b"], before["a"], before["a again"]]
    assert len({new, *rest}) == 4


def test_another_file_role_team_or_model_gives_another_id(read):
    variants = [read("a"), read("a", "other.txt"), read("a", role="x"), read("a", team="x"), read("a", model="p/m")]
    assert len({ids(lines)[0] for lines in variants}) == 5


def test_a_json_line_overrides_the_options_and_keeps_its_task_unchanged(read):
    line = json.dumps(
        {" Task": " two\nlines ", "ID": 7, "team": " review", "timeout": "1m", "depth": 2.0, "source": "crm"}
    )
    (parsed,) = read(line, role="writer", model="p/m")
    assert parsed.request == {
        "task": " two\nlines ",
        "id": "7",
        "team": "review",
        "model": "p/m",
        "timeout": 60,
        "depth": 2,
    }


def test_text_that_only_resembles_json_is_a_task(read):
    tasks = ["[urgent] call back", "{name} is a placeholder", '"Quoted" words']
    assert [line.request["task"] for line in read("\n".join(tasks))] == tasks


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"task": "cut off', "not valid JSON"),
        ("{'task': 'python'}", "not valid JSON"),
        ("plain text", "not valid JSON"),
        ("[1]", "not an object"),
        ('{"prompt": "x"}', "has no task"),
        ('{"task": " "}', "has no task"),
        ('{"task": 3}', "must be text"),
        ('{"task": "x", "rol": "critic"}', "did you mean 'role'"),
        ('{"task": "x", "TASK": "y"}', "given twice"),
        ('{"task": "x", "depth": "deep"}', "whole number"),
        ('{"task": "x", "timeout": "soon"}', "not a duration"),
        ('{"task": "\\ud800"}', "surrogate"),
        ('{"task": "x", "id": "first"}', "line 1 has the same id"),
        pytest.param('{"task": ' + "[" * 100_000, "nested too deeply", id="deep"),
    ],
)
def test_a_bad_line_fails_alone_with_its_cause(read, bad, cause):
    first, second, third = read(f'{{"task": "a", "id": "first"}}\n\n{bad}\n"c"\n', "tasks.jsonl")
    assert (first.problem, third.problem, third.request["task"]) == (None, None, "c")
    assert second.number == 3
    assert cause in second.problem


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tasks.txt", "\n  \n", "holds no task"),
        ("tasks.txt", '[\n  {"task": "a"}\n]', "JSON array"),
        ("tasks.txt", '["a", "b"]', "JSON array"),
        ("tasks.json", '{\n  "task": "a"\n}', "indented JSON"),
        ("tasks.CSV", "task,role\na,critic", "a table is not a batch file"),
        ("tasks.txt", b"PK\x03\x04\x00\x00\x00binary stuff here", "not plain text"),
        ("tasks.txt", "abc".encode("utf-16")[:-1], "UTF-16"),
    ],
)
def test_a_file_that_is_no_batch_is_refused_before_anything_is_spent(read, name, content, cause):
    with pytest.raises(CommandError, match=cause) as refusal:
        read(content, name)
    assert refusal.value.status is Status.USAGE
