"""Keys that a model misnames. Validation would drop such a key, and read the one that was meant as its default."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from pydantic import AliasChoices, AliasPath, BaseModel
from pydantic.fields import FieldInfo


def misnamed_keys(value: object, given: object, path: str = "") -> Iterator[str]:
    """A fault for each object in the JSON `given` that has an unknown key and lacks a known one.

    `value` is what pydantic made of `given`, so that aliases count as known.
    """
    if isinstance(value, BaseModel) and value.__pydantic_root_model__:
        yield from misnamed_keys(vars(value)["root"], given, path)
    elif isinstance(value, BaseModel) and isinstance(given, dict):
        known, missing = set(), []
        for name, field in type(value).model_fields.items():
            keys = [*_keys_of(name, field), *([name] if name in value.model_fields_set else [])]
            known.update(keys)
            if (key := next((key for key in keys if key in given), None)) is not None:
                yield from misnamed_keys(getattr(value, name), given[key], f"{path}{key}.")
            elif name not in value.model_fields_set:
                missing.append(keys[0])
        if value.model_extra is None and (fault := misnamed([key for key in given if key not in known], missing)):
            yield f"{path[:-1]}: {fault}" if path else fault
    elif isinstance(value, list | tuple) and isinstance(given, list):
        for number, (each, part) in enumerate(zip(value, given, strict=False)):
            yield from misnamed_keys(each, part, f"{path}{number}.")
    elif isinstance(value, dict) and isinstance(given, dict):
        for (key, part), each in zip(given.items(), value.values(), strict=False):
            yield from misnamed_keys(each, part, f"{path}{key}.")


def misnamed(unknown: Collection[str], missing: Collection[str]) -> str | None:
    """In words for the model."""
    if not (unknown and missing):
        return None
    names = ", ".join(repr(key[:80]) for key in list(unknown)[:5])
    return f"there is no key {names}; rename it or leave it out. These are missing: {', '.join(missing)}"


def _keys_of(name: str, field: FieldInfo) -> list[str]:
    alias = field.validation_alias or name
    choices = alias.choices if isinstance(alias, AliasChoices) else [alias]
    return [str(each.path[0]) if isinstance(each, AliasPath) else each for each in choices]
