"""Keys that a model misnames. Validation would drop such a key, and read the one that was meant as its default."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass

from pydantic import AliasChoices, AliasPath, BaseModel
from pydantic.fields import FieldInfo


@dataclass(frozen=True, slots=True)
class Misnamed:
    """An object that has unknown keys and lacks known ones. `path` ends with a dot, unless it is empty."""

    path: str
    unknown: Sequence[str]
    missing: Sequence[str]

    @property
    def message(self) -> str:
        """In words for the model."""
        where, names = self.path and f"{self.path[:-1]}: ", ", ".join(repr(key[:80]) for key in self.unknown[:5])
        return f"{where}there is no key {names}; leave it out, or use the one you meant of: {', '.join(self.missing)}"

    @property
    def is_misspelling(self) -> bool:
        import difflib

        return any(difflib.get_close_matches(key[:80].lower(), self.missing, cutoff=0.5) for key in self.unknown[:100])


def misnamed_keys(value: object, given: object, path: str = "") -> Iterator[Misnamed]:
    """Each such object in the JSON `given`.

    `value` is what pydantic made of `given`, so that aliases count as known.
    """
    if isinstance(value, BaseModel) and value.__pydantic_root_model__:
        yield from misnamed_keys(vars(value)["root"], given, path)
    elif isinstance(given, dict) and (names := _keys_by_field(value)):
        known, missing = {key for keys in names.values() for key in keys}, []
        for name, keys in names.items():
            if (key := next((key for key in keys if key in given), None)) is not None:
                yield from misnamed_keys(getattr(value, name), given[key], f"{path}{key}.")
            elif name not in getattr(value, "model_fields_set", ()):
                missing.append(keys[0])
        unknown = [key for key in given if key not in known]
        if unknown and missing and getattr(value, "model_extra", None) is None:
            yield Misnamed(path, unknown, missing)
    elif isinstance(value, list | tuple) and isinstance(given, list):
        for number, (each, part) in enumerate(zip(value, given, strict=False)):
            yield from misnamed_keys(each, part, f"{path}{number}.")
    elif isinstance(value, dict) and isinstance(given, dict):
        for key, each in value.items():
            yield from misnamed_keys(each, given.get(str(key)), f"{path}{key}.")


def _keys_by_field(value: object) -> dict[str, list[str]]:
    """The keys by which each field of a model or a dataclass can be given."""
    if isinstance(value, BaseModel):
        given, declared = value.model_fields_set, type(value).model_fields
        return {name: [*_keys_of(name, each), *([name] if name in given else [])] for name, each in declared.items()}
    if is_dataclass(value):
        aliased = getattr(value, "__pydantic_fields__", {})
        return {
            x.name: _keys_of(x.name, aliased[x.name]) if x.name in aliased else [x.name]
            for x in fields(value)
            if x.init
        }
    return {}


def _keys_of(name: str, field: FieldInfo) -> list[str]:
    alias = field.validation_alias or name
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [str(each.path[0]) if isinstance(each, AliasPath) else each for each in choices]
