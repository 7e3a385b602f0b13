"""In the manual, each Python block is a whole script, each TOML block a valid config, and no link is broken."""

import re
import shutil
from pathlib import Path

import pytest

from runtime.config import load_config
from tests.support.forks import run_python

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def name(page):
    return page.relative_to(ROOT).as_posix()


def blocks(language):
    found = ((page, re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)) for page in PAGES)
    return [pytest.param(code, id=f"{name(page)}-{n}") for page, codes in found for n, code in enumerate(codes, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("code", blocks("python"))
def test_a_python_block_runs_and_prints_what_its_comments_say(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    ran = run_python("example.py", cwd=tmp_path)
    assert ran.returncode == 0, ran.stderr
    for promised in re.findall(r"^\s*print\(.*\)  # (.+)$", code, re.M):
        assert promised in ran.stdout


@pytest.mark.parametrize("text", blocks("toml"))
def test_a_toml_block_is_a_valid_config(text, tmp_path):
    (tmp_path / "beamtree.toml").write_text(text)
    shutil.copy(ROOT / "examples/chat/chat_server.py", tmp_path)
    assert load_config(tmp_path / "beamtree.toml").model_fields_set - {"path"}


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```|`[^`\n]*`", "", page.read_text(), flags=re.M | re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)$", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
