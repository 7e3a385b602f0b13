import os
import subprocess
import sys
from pathlib import Path

import pytest

USAGE = Path(__file__).with_name("typed_usage.py")


@pytest.mark.slow
@pytest.mark.timeout(300)  # with no cache, mypy reads every package that is imported
def test_a_wrong_handler_argument_or_reply_fails_mypy():
    options = ["--strict", "--follow-imports=silent", f"--config-file={os.devnull}", "--cache-dir=.mypy_cache/usage"]
    command = [sys.executable, "-m", "mypy", *options, USAGE]
    done = subprocess.run(command, cwd=USAGE.parents[2], capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "Success: no issues found in 1 source file", done.stdout
