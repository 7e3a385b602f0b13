"""`python -m runtime` and `beamtree`."""

import os
import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> int:
    _fill_closed_streams()
    if shadow := _shadowing_file():
        sys.stderr.write(
            f"beamtree: {shadow} hides beamtree's own package of that name; "
            "rename it, or run `beamtree` instead of `python -m runtime`\n"
        )
        return 2
    try:
        from runtime.cli import main as run_command

        return run_command(sys.argv[1:])
    except KeyboardInterrupt:
        return 130


def _fill_closed_streams() -> None:
    """After `>&-`, the journal or a socket would be given that descriptor, and whatever is printed would go into it."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            stream = Path(os.devnull).open(mode, encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


def _shadowing_file() -> str | None:
    """`python -m` puts the current folder first on the path, where a user's actors.py would be taken for ours."""
    home = Path(__file__).resolve().parent.parent
    for name in ("actors", "registry", "supervisors"):
        spec = find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve() != (home / name / "__init__.py").resolve():
            return spec.origin
    return None


if __name__ == "__main__":
    sys.exit(main())
