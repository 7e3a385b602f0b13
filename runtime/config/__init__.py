"""A TOML file, read into the settings that each layer owns.

    config = load_config("beamtree.toml")    # raises ConfigError, which lists every problem

Names are imported when first used, so that the command line can find the state folder without loading pydantic.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from runtime.config._load import load_config
    from runtime.config._model import ClusterSettings, Config, HttpSettings, RuntimeSettings
    from runtime.config._problems import ConfigError
    from runtime.config._references import check_references

__all__ = [
    "ClusterSettings",
    "Config",
    "ConfigError",
    "HttpSettings",
    "RuntimeSettings",
    "check_references",
    "load_config",
]

_MODULES = {"load_config": "_load", "ConfigError": "_problems", "check_references": "_references"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES.get(name, '_model')}"), name)
