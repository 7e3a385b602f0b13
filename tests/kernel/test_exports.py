import re
from pathlib import Path

import pytest

import actors
import registry
import supervisors

DOCS = Path(__file__).parents[2] / "docs"
PAGES = {"actors", "otp", "threads-and-processes"}


@pytest.mark.parametrize("package", [actors, registry, supervisors], ids=lambda package: package.__name__)
def test_every_exported_name_exists_and_is_in_the_docs(package):
    text = "".join(page.read_text() for page in DOCS.rglob("*.md") if page.stem in PAGES)
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert [name for name in package.__all__ if name not in words or not hasattr(package, name)] == []
