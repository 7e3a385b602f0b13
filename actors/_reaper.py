"""The parent of one program, which ends everything that the program has started. `_guard` is the other end.

It runs as a script in a bare interpreter, once for each program, so it imports as little as it can. On Linux it is a
subreaper: a descendant whose parent ends becomes its child, whatever group or session that descendant has moved to.

Its stdin is a socket. It reads the program's three streams, then the command, then a byte for each signal to pass on.
The end of that input ends the program. It writes two lines: the pid or why there is none, and the exit status.
"""

import _signal as signal  # type: ignore[import-not-found]
import _socket
import marshal
import os
import select
import struct
import sys
import time

IGNORED = ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2", "TSTP", "TTIN", "TTOU", "PIPE", "XFSZ")
"""By the guard, and so by this process. The program gets their default actions."""
SIZE = struct.Struct("!I")
STREAMS = struct.Struct("3i")

_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_SECONDS = 5.0  # one that is stuck in the kernel has its SIGKILL, and is not waited for


def main() -> None:
    group = os.getpgrp()
    os.setpgid(0, 0)  # out of reach of what is sent to the program's group
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    child_ended = _hear_of_children()
    try:
        program = _start(group)
    except (OSError, ValueError) as error:
        _report((*error.args, error.filename) if isinstance(error, OSError) else str(error))
        return
    _report(program)
    status = _watch(program, group, child_ended)
    _signal(-group, signal.SIGSTOP)  # all at once, so that none acts on the end of another
    if status is None:
        _signal(program, signal.SIGKILL)
        status = os.waitpid(program, 0)[1]
    _end_descendants()
    _report(os.waitstatus_to_exitcode(status))
    if os.getppid() == group:
        _signal(group, signal.SIGCONT)  # the guard, which reaps this process and then kills what is left of the group
    else:
        _signal(-group, signal.SIGKILL)


def _hear_of_children() -> int:
    """A descriptor that is readable once a child has ended."""
    readable, writable = os.pipe()
    os.set_blocking(writable, False)
    signal.set_wakeup_fd(writable, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    return readable


def _start(group: int) -> int:
    owner = _socket.socket(fileno=os.dup(0))
    streams = STREAMS.unpack(owner.recvmsg(1, _socket.CMSG_SPACE(STREAMS.size))[1][0][2])
    try:
        argv, env, cwd = marshal.loads(_read(*SIZE.unpack(_read(SIZE.size))))
        for stream in streams:
            os.set_inheritable(stream, False)
        if cwd is not None:
            os.chdir(cwd)
        os.putenv("PATH", env.get(b"PATH", os.defpath))  # where posix_spawnp looks
        return os.posix_spawnp(
            argv[0],
            argv,
            env,
            file_actions=[(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)],
            setpgroup=group,
            setsigdef=[getattr(signal, f"SIG{name}") for name in IGNORED],
        )
    finally:
        for stream in streams:
            os.close(stream)


def _read(size: int) -> bytes:
    data = b""
    while len(data) < size:
        data += os.read(0, size - len(data)) or sys.exit()
    return data


def _report(message: object) -> None:
    try:
        os.write(0, f"{message!a}\n".encode())
    except OSError:  # the owner has died
        return


def _watch(program: int, group: int, child_ended: int) -> int | None:
    """The program's wait status, or None if the owner lets go of it first."""
    while True:
        if child_ended in select.select([0, child_ended], [], [])[0]:
            os.read(child_ended, 4096)
            if (status := _reap()[0].get(program)) is not None:
                return status
            if not select.select([0], [], [], 0)[0]:
                continue
        try:
            (number,) = os.read(0, 1)
        except (OSError, ValueError):
            return None
        _signal(-group, number)
        if _has_left(program, group):
            _signal(program, number)


def _has_left(program: int, group: int) -> bool:
    try:
        return os.getpgid(program) != group
    except OSError:  # as macOS says of one that has ended
        return False


def _reap() -> tuple[dict[int, int], bool]:
    """The wait statuses of the children that have ended, and whether any is left."""
    ended: dict[int, int] = {}
    try:
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = child[1]
    except ChildProcessError:
        return ended, False
    return ended, True


def _end_descendants() -> None:
    """Again and again, since one may start another just before it is killed."""
    if not os.path.exists(f"/proc/self/task/{os.getpid()}"):
        return  # not Linux, or its numbers are those of another namespace
    give_up = time.monotonic() + _SWEEP_SECONDS
    while _reap()[1] and time.monotonic() < give_up:
        killed = [_signal(pid, signal.SIGKILL) for pid in _descendants()]
        if killed and not any(killed):
            return  # the rest belong to another user
        time.sleep(0.002)


def _descendants() -> list[int]:
    """Parents come before their children."""
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as stat:
                parent = int(stat.read().rpartition(b")")[2].split()[1])
        except (OSError, IndexError):
            continue
        children.setdefault(parent, []).append(int(name))
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, [])
    return found


def _signal(target: int, number: int) -> bool:
    """False if it is not allowed. A negative target is a group."""
    try:
        os.kill(target, number)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return True


if __name__ == "__main__":
    main()
    os._exit(0)
