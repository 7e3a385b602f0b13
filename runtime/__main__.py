"""`python -m runtime` and `beamtree`."""

import sys
from importlib.util import find_spec
from pathlib import Path


def main() -> int:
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
