"""A fork must look like a new interpreter, or the tests that use one would check something else."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.forks import python, run_python

IMPORTS = ("colorsys",)
SELF_PORTRAIT = """
import json, os, signal, sys
streams = [(x.encoding, x.errors, x.line_buffering, x.write_through) for x in (sys.stdin, sys.stdout, sys.stderr)]
process = [os.getcwd(), dict(os.environ), os.listdir("/dev/fd"), str(signal.getsignal(signal.SIGINT))]
print(json.dumps([__name__, sys.argv, sys.path, streams, process, "colorsys" in sys.modules]))
sys.exit("goodbye")
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there are forks only on Linux")


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize(
    "program", [["-c", SELF_PORTRAIT], ["-m", "portrait"], ["portrait.py"]], ids=["c", "m", "file"]
)
def test_a_fork_differs_from_a_new_interpreter_only_in_what_it_has_imported(program, unbuffered, tmp_path):
    (tmp_path / "portrait.py").write_text(SELF_PORTRAIT)
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONUNBUFFERED": unbuffered, "LC_ALL": "C.UTF-8", "A": "b"}}
    fork, new = (run_python(*program, "word", imports=imports, **options) for imports in (IMPORTS, None))
    assert (fork.returncode, fork.stderr) == (new.returncode, new.stderr) == (1, "goodbye\n")
    assert json.loads(fork.stdout) == [*json.loads(new.stdout)[:-1], True]


def test_a_fork_is_our_child():
    code = "import os; print(os.getppid(), flush=True); input()"
    with python("-c", code, imports=IMPORTS, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as fork:
        assert int(fork.stdout.readline()) == os.getpid()
        fork.kill()
        assert fork.wait() == -signal.SIGKILL
