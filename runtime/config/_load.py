"""From a file to a Config, or to all of its problems at once."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from runtime.journal import JournalSettings

from ._model import NAMED_SECTIONS, Config
from ._problems import Location, Problem, config_error, explain, number_expected, unknown_key
from ._references import broken_references
from ._text import NOT_UNICODE, is_undecoded
from ._toml import local_path, read_toml

Tables = dict[str, Any]

_MAX_NESTING = 16
_VERBATIM = frozenset({"prompt", "description", "task", "subtask", "command", "env", "args"})
_PATHS = frozenset({"state_dir", "cache_dir", "cwd", "api_key_file"})
_VARIABLE = re.compile(r"[A-Za-z_][A-Za-z\d_]*")


def load_config(path: str | Path) -> Config:
    """Read and check a config file. This imports the modules of its tools, and reaches no network.

    Raises:
        ConfigError: With every problem in the file.
    """
    return _config_of(Path(path), _read(Path(path)))


def load_journal_settings(file: Path | None) -> JournalSettings:
    """That section alone, so that a config whose tools are broken still leads to its journal."""
    return _config_of(file, {"journal": _read(file).get("journal", {})}).journal if file else JournalSettings()


def _read(file: Path) -> Tables:
    try:
        return read_toml(file)
    except ValueError as error:
        raise config_error(file, [Problem((), str(error))]) from None


def _config_of(file: Path, tables: Tables) -> Config:
    tidier = _Tidier(file.absolute().parent)
    tables = tidier.tidy(tables, ())
    problems = tidier.problems
    declared = {name: set(table) for name in NAMED_SECTIONS if isinstance(table := tables.get(name), dict)}
    if "path" in tables:
        problems.append(Problem(("path",), unknown_key(("path",), Config)))
    if isinstance(tables.get("http"), dict):
        tables["http"].setdefault("enabled", True)
    config = _sound_part(tables | {"path": file.absolute()}, problems)
    problems += broken_references(config, declared)
    if problems:
        raise config_error(file, problems)
    return config


def _sound_part(tables: Tables, problems: list[Problem]) -> Config:
    """Validate, and leave out whatever fails, so that the references in the rest can be checked too."""
    first_try = True
    while True:
        try:
            return Config.model_validate(tables)
        except ValidationError as invalid:
            errors = {tuple(_location(tables, error["loc"])): error for error in reversed(invalid.errors())}
        # Later errors only follow from what was left out.
        if first_try:
            known = [problem.location for problem in problems]
            problems += [
                explain(error, location, Config)
                for location, error in reversed(errors.items())
                if not any(_follows_from(other, location) for other in known)
            ]
        first_try = False
        for location in errors:
            _remove(tables, location)


def _follows_from(known: Location, location: Location) -> bool:
    return 0 < len(location) < len(known) and known[: len(location)] == location


def _location(value: Any, pydantic_location: Location) -> Iterator[str | int]:
    """The part of an error's location that is in the file; pydantic adds the branches of unions."""
    for part in pydantic_location:
        in_list = isinstance(value, list) and isinstance(part, int)
        if not (in_list or (isinstance(value, dict) and part in value)):
            return
        yield part
        value = value[part]


def _remove(value: Any, location: Location) -> None:
    """Remove the key at `location`, or the whole list that holds it."""
    key, *rest = location
    if rest and isinstance(value.get(key), dict):
        _remove(value[key], tuple(rest))
    else:
        value.pop(key, None)


class _Tidier:
    """Takes out what editors and pasting put in by accident, and reports what would otherwise be misread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.problems: list[Problem] = []

    def tidy(self, value: Any, location: Location) -> Any:
        if len(location) > _MAX_NESTING:
            return None  # no setting is this deep, so validation refuses the key above
        if isinstance(value, dict):
            return self._table(value, location)
        if isinstance(value, list):
            return [self.tidy(item, (*location, index)) for index, item in enumerate(value)]
        if isinstance(value, str):
            try:
                return self._text(value, location)
            except ValueError as error:
                self.problems.append(Problem(location, str(error)))
        elif isinstance(value, bool) and "args" not in location[2:] and (expected := number_expected(location, Config)):
            self.problems.append(Problem(location, f"it must be {expected}"))  # pydantic would take true for 1
        return value

    def _table(self, table: Tables, location: Location) -> Tables:
        tidied: Tables = {}
        for written, value in table.items():
            name, known = _name(written), len(self.problems)
            if is_undecoded(name):
                self.problems.append(Problem(location, f"a name here {NOT_UNICODE}"))
            elif name in tidied:
                self.problems.append(Problem((*location, name), "it is given twice; keep one"))
            else:
                value = self.tidy(value, (*location, name))
                if len(self.problems) == known or isinstance(value, dict):
                    tidied[name] = value
        return tidied

    def _text(self, text: str, location: Location) -> str:
        if is_undecoded(text):
            raise ValueError(f"it {NOT_UNICODE}")
        keys = [part for part in location[2 if location[0] in NAMED_SECTIONS else 1 :] if isinstance(part, str)]
        if not keys:
            return text
        if _VERBATIM.intersection(keys):
            if re.search(r"[\b\f]" if keys[0] != "command" else r"[\b\f\t\r]", text):
                raise ValueError("a backslash in it was read as an escape; write \\\\, or use 'single quotes'")
            return text
        if keys[-1] in _PATHS or (keys[-1] == "weights" and text.strip().startswith(".")):
            return str(local_path(text, self._folder))
        text = _name(text)
        if re.search(r"[\x00-\x1f]", text):
            raise ValueError(
                "it holds a control character; was a backslash read as an escape? Use / or 'single quotes'"
            )
        if any(key.endswith("_env") and key != "pass_env" for key in keys) and not _is_variable(text):
            raise ValueError("it must be the name of an environment variable, such as LLM_KEY, and not its value")
        return text


def _name(text: str) -> str:
    return unicodedata.normalize("NFC", text.strip())


def _is_variable(text: str) -> bool:
    """Some API keys are valid names too. Unlike names, they hold a long run that mixes letters and digits."""
    return bool(_VARIABLE.fullmatch(text)) and not re.search(r"(?=[A-Za-z]{0,200}\d)[A-Za-z\d]{20}", text)
