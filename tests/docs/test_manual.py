"""The manual's examples run, and its links lead somewhere.

A Python or TOML block stands alone, unless its first line is a comment with a file's name. Such a block is saved under
that name, for the commands in the page's `console` blocks. In their output, "..." stands for any text.
"""

import re
import shlex
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from runtime.config import load_config
from tests.support.cli import Project
from tests.support.forks import run_python
from tests.support.waiting import until_blocking

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
FILE_NAME = re.compile(r"# (\w+\.(?:py|toml))\n")


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page):
    return re.findall(r"^ *```(\w+)\n(.*?)^ *```", page.read_text(), re.M | re.S)


def standalone(language):
    return [
        pytest.param(code, id=f"{name(page)}-{n}")
        for page in PAGES
        for n, (kind, code) in enumerate(blocks(page), 1)
        if kind == language and not FILE_NAME.match(code)
    ]


def links(page):
    """The file and the anchor of each link within the repository."""
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose)
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


class Shell:
    """The few commands that the manual has its reader type. Each gives what the reader then sees."""

    def __init__(self, project, stack):
        self.project, self.stack = project, stack

    def run(self, line):
        match shlex.split(line):
            case ["python", *arguments]:
                ran = run_python(*arguments, cwd=self.project.folder)
                assert ran.returncode in (0, -signal.SIGKILL), ran.stderr
                return ran.stdout + ran.stderr + ("Killed\n" if ran.returncode else "")
            case ["beamtree", "serve", "2>", _, "&"]:
                self.daemon = self.stack.enter_context(self.project.daemon("serve"))
                return ""
            case ["kill", "-9", "$!"]:
                self.daemon.popen.kill()
                self.daemon.wait()
                return ""
            case ["beamtree", *arguments]:
                ran = self.project.run(*arguments)
                assert ran.status == 0, ran.err
                if "--detach" in arguments:  # a reader types slowly enough for the run to reach its question
                    until_blocking(lambda: "an answer to a question" in self.project.run("dump").out)
                return ran.out
        pytest.fail(f"this test cannot run: {line}")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if "console" in dict(blocks(page))], ids=name)
def test_a_page_of_commands_can_be_followed_as_written(page, tmp_path):
    project = Project(tmp_path)
    with ExitStack() as stack:
        shell = Shell(project, stack)
        for kind, code in blocks(page):
            if file := FILE_NAME.match(code):
                project.write(file[1], code)
            elif kind == "console":
                for line, promised in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", code, re.M):
                    seen = shell.run(line)
                    assert re.fullmatch(".*".join(map(re.escape, promised.split("..."))), seen, re.S), (line, seen)


@pytest.mark.slow
@pytest.mark.parametrize("code", standalone("python"))
def test_a_python_block_runs_and_prints_what_its_comments_say(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    ran = run_python("example.py", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    for promised in re.findall(r"^\s*print\(.*\)  # (.+)$", code, re.M):
        assert promised in ran.stdout


@pytest.mark.parametrize("text", standalone("toml"))
def test_a_toml_block_is_a_valid_config(text, tmp_path):
    (tmp_path / "beamtree.toml").write_text(text)
    shutil.copy(ROOT / "examples/chat/chat_server.py", tmp_path)
    assert load_config(tmp_path / "beamtree.toml").model_fields_set - {"path"}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_each_block_is_closed_before_the_next_opens(page):
    assert re.fullmatch(r"(\w*\n\n)*", "".join(re.findall(r"^ *```(.*\n)", page.read_text(), re.M)))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists(), target
        if anchor:
            prose = re.sub(r"^```.*?^```", "", target.read_text(), flags=re.M | re.S)
            headings = re.findall(r"^#+ (.*)$", prose, re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    assert {target for target, _ in links(index)} == set(PAGES) - {ROOT / "README.md", index}
