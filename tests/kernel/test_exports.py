import re
from pathlib import Path

import pytest

import actors
import registry
import supervisors

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("package", [actors, registry, supervisors], ids=lambda package: package.__name__)
def test_every_exported_name_exists_and_is_in_the_docs(package):
    text = "".join((DOCS / page).read_text() for page in ("actors.md", "otp.md", "threads-and-processes.md"))
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", text))))
    assert [name for name in package.__all__ if name not in words or not hasattr(package, name)] == []
