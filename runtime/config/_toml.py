"""Reads a config file into plain tables. It imports nothing heavy, since `dump` comes here for the state folder."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ._text import decode

MAX_BYTES = 4 * 1024 * 1024

# The line at fault is never quoted, because it may hold a key. These say what is likely to be wrong with it.
_HINTS = (
    (r"[\u2018\u2019\u201c\u201d\u201e]", 'replace the curly quotes with straight ones (")'),
    (r"[\xa0\u2000-\u200b\u202f\u3000]", "replace the non-breaking or invisible spaces with plain ones"),
    (r'"[^"]*\\', "a backslash starts an escape between double quotes; write paths with /, or use 'single quotes'"),
    (r"=\s*(?:True|False|TRUE|FALSE)\b", "write true and false in lower case"),
    (r"=\s*\d+,\d", "write numbers with a decimal point and without commas"),
    (r"""=\s*(?!true\b|false\b|[\d_.+-]+\s*(?:#|$))[^\s"'\[{]""", 'put text and durations in quotes, such as "20s"'),
    (r"^\s*```", "remove the Markdown fence"),
    (r"^\s*(?:;|//)", "a comment starts with #"),
    (r"^\s*[\w.-]+\s*:", "write key = value"),
)


def read_toml(path: Path) -> dict[str, Any]:
    """Raises ValueError with the cause and the remedy."""
    import tomllib  # a program with no config file comes to this module too

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except FileNotFoundError:
        raise ValueError("there is no such file; `beamtree init` writes one") from None
    except OSError as error:
        raise ValueError(f"cannot be read ({error.strerror}); name a TOML file that you may read") from None
    if len(data) > MAX_BYTES:
        raise ValueError(f"it is larger than a config may be ({MAX_BYTES // 2**20} MiB); is it the right file?")
    text = decode(data)
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ValueError(_explain(str(error), text)) from None
    except RecursionError:
        raise ValueError("it is nested too deeply to be a config; is it the right file?") from None


def state_dir_in(path: Path) -> Path | None:
    """The file's `runtime.state_dir`, whatever else is wrong with it. Raises ValueError if that is in doubt."""
    value: Any = read_toml(path)
    for key in ("runtime", "state_dir"):
        if not isinstance(value, dict):
            raise ValueError("runtime: it must be a [section]")
        if key not in value:
            # Passing over a misspelt name would lead to another folder, and perhaps to another daemon.
            for written in value:
                if re.sub(r"[\W_]", "", written).lower() in (key.replace("_", ""), "statedir"):
                    raise ValueError(f"{written}: write state_dir under [runtime], both in lower case")
            return None
        value = value[key]
    try:
        if not isinstance(value, str):
            raise ValueError("it must be a path, in quotes")
        return local_path(value, path.absolute().parent)
    except ValueError as error:
        raise ValueError(f"runtime.state_dir: {error}") from None


def read_only_at_start(path: Path | None) -> dict[str, object]:
    """The parts of the file that a reload does not apply, as they are written."""
    try:
        tables = read_toml(path) if path else {}
    except ValueError:
        tables = {}
    runtime = tables.get("runtime")
    sections = {f"[{name}]": tables.get(name) for name in ("journal", "http", "cluster")}
    return {name: runtime.get(name) if isinstance(runtime, dict) else None for name in ("state_dir", "deps")} | sections


def mailboxes_in(path: Path | None) -> dict[str, int]:
    """The `mailbox` of each role that sets one, read without importing any role's tools."""
    try:
        roles = read_toml(path).get("roles") if path else None
    except ValueError:
        return {}
    tables = roles.items() if isinstance(roles, dict) else ()
    return {name: role["mailbox"] for name, role in tables if type(role) is dict and type(role.get("mailbox")) is int}


def local_path(text: str, folder: Path) -> Path:
    """The path that `text` names in a config file in `folder`. Raises ValueError for one that only Windows reads."""
    text = text.strip()
    if not text:
        raise ValueError("it is empty; name a folder, or remove the key")
    if re.search(r"^[A-Za-z]:[/\\]|[\\\x00-\x1f]", text):
        raise ValueError("it has a backslash or a drive letter; write a path of this machine, with /")
    try:
        return folder / Path(text).expanduser()
    except RuntimeError:
        raise ValueError("its ~ names no known home folder; write the path in full") from None


def _explain(error: str, text: str) -> str:
    lines = text.rstrip("\n").split("\n")
    found = re.search(r"at line (\d+)", error)
    line = lines[min(int(found[1]), len(lines)) - 1 if found else -1][:1000]
    if error.startswith(("Cannot overwrite", "Cannot declare")):
        hint = "a key or a [section] may appear only once"
    else:
        hint = next((hint for pattern, hint in _HINTS if re.search(pattern, line)), "correct that line")
    return f"not valid TOML: {error}; {hint}"
