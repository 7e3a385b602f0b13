"""Processes that other programs start. They are not our children, and so cannot be waited for."""

import subprocess
import sys
import time
from pathlib import Path

QUICK_START = str(Path(__file__).with_name("quick_start"))
"""A folder for their PYTHONPATH. Its one file says why."""


def stat_of(pid: int) -> list[str]:
    """The fields of /proc/PID/stat that follow the name; none if it is gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return []


def is_running(pid: int) -> bool:
    """A zombie is not: it only waits for whoever adopted it to notice."""
    if sys.platform == "linux":  # `ps` would take a whole core from whatever is waited for
        state = "".join(stat_of(pid)[:1])
    else:
        state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def survivors(*pids: int, within: float = 10) -> list[int]:
    deadline = time.monotonic() + within
    while (running := [pid for pid in pids if is_running(pid)]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return running


def descendants(pid: int) -> list[int]:
    """Zombies too. Parents come before their children."""
    with subprocess.Popen(["ps", "-A", "-o", "pid=,ppid="], stdout=subprocess.PIPE, text=True) as ps:
        rows = [tuple(map(int, line.split())) for line in ps.stdout]
    found = [pid]
    for each in found:
        found += [child for child, parent in rows if parent == each and child != ps.pid]
    return found[1:]
