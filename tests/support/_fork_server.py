"""The process that `forks` starts: it imports modules once, and then forks a program for each request."""

import atexit
import fcntl
import gc
import importlib
import json
import os
import runpy
import socket
import sys
import types
from pathlib import Path


def main() -> None:
    descriptor, *imports = sys.argv[1:]
    gc.disable()
    for name in imports:
        importlib.import_module(name)
    del sys.path[: 1 if sys.flags.safe_path else 2]  # the checkout, and what -c puts first
    gc.freeze()  # or a fork's collections would copy every page
    atexit.register(gc.freeze)  # a command unfreezes at its end
    gc.enable()
    with socket.socket(fileno=int(descriptor)) as tests:
        request = _fork_on_request(tests)
    if request:
        _take_descriptors(request["numbers"], request["descriptors"])
        os.chdir(request["cwd"])
        os.environ.clear()
        os.environ.update(request["env"])
        _run(*request["arguments"])


def _fork_on_request(tests: socket.socket) -> dict | None:
    """In each fork it returns the request, and in the server None, once the tests have ended."""
    tests.send(b"ready")
    while True:
        message, descriptors, _, _ = socket.recv_fds(tests, 1 << 20, 64)
        if not message:
            return None
        ours, theirs = socket.socketpair()
        if (parent := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            ours.close()
            with theirs:
                theirs.send(str(os.getpid()).encode())
                theirs.recv(1)  # until its parent has ended, and the tests have adopted it
            return json.loads(message) | {"descriptors": descriptors}
        theirs.close()
        _close(*descriptors)
        with ours:
            os.waitpid(parent, 0)
            tests.send(ours.recv(64))


def _close(*descriptors: int) -> None:
    for each in descriptors:
        os.close(each)


def _take_descriptors(numbers: list[int], descriptors: list[int]) -> None:
    """The standard streams are opened anew, since their buffering depends on what they lead to."""
    copies = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    _close(*descriptors)
    for number, copy in zip(numbers, copies, strict=True):
        os.dup2(copy, number)
    _close(*copies)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        raw = number and old.write_through
        binary = open(number, "wb" if number else "rb", 0 if raw else -1, closefd=False)  # noqa: SIM115
        by_line = not raw and (name == "stderr" or binary.isatty())
        new = type(old)(binary, old.encoding, old.errors, "\n", by_line, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _run(first: str, *rest: str) -> None:
    """As the interpreter would with these arguments."""
    program = sys.modules["__main__"] = types.ModuleType("__main__")
    if not sys.flags.safe_path:
        sys.path.insert(0, {"-c": "", "-m": str(Path.cwd())}.get(first, str(Path(first).resolve().parent)))
    if first == "-m":
        sys.argv = [first, *rest[1:]]
        runpy._run_module_as_main(rest[0])
    elif first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(compile(rest[0], "<string>", "exec"), vars(program))
    else:
        sys.argv, program.__file__ = [first, *rest], str(Path(first).absolute())
        exec(compile(Path(first).read_bytes(), program.__file__, "exec"), vars(program))
