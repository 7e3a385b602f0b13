"""Types are behaviour. In each typed_usage.py, a `type: ignore` marks a mistake that mypy must catch."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# As a user would have it, without pydantic's plugin. The examples use none of the skipped packages, which are large.
CONFIG = """
[mypy]
strict = True
follow_imports = silent
explicit_package_bases = True

[mypy-aiohttp.*,anthropic.*,httpx2.*,huggingface_hub.*,mcp.*,openai.*,opentelemetry.*,psycopg.*,rattler.*,ray.*,rich.*]
follow_imports = skip
"""


@pytest.mark.slow
def test_a_wrong_handler_argument_or_reply_fails_mypy_for_every_kind_of_actor_and_the_portal(tmp_path):
    (config := tmp_path / "mypy.ini").write_text(CONFIG)
    examples = [f"tests/{folder}/typed_usage.py" for folder in ("kernel", "edges", "durable_actors")]
    command = [sys.executable, "-m", "mypy", f"--config-file={config}", "--cache-dir=.mypy_cache/usage", *examples]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "Success: no issues found in 3 source files", done.stdout
