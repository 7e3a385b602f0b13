"""A TOML file, read into the settings that each layer owns.

    config = load_config("beamtree.toml")    # raises ConfigError, which lists every problem

Names are imported when first used, so that the command line can find the state folder without loading pydantic.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from runtime._lazy import lazy_exports

if TYPE_CHECKING:
    from runtime.config._actors import ActorSettings, ActorSource, with_host_defaults
    from runtime.config._given import given_settings, with_given
    from runtime.config._load import load_config, load_journal_settings
    from runtime.config._model import ClusterSettings, Config, HttpSettings, RuntimeSettings
    from runtime.config._problems import ConfigError
    from runtime.config._references import actor_specs, check_references, durable_classes, secret_variables, unmet_needs
    from runtime.config._text import NOT_UNICODE, decode, is_undecoded
    from runtime.config._toml import mailboxes_in, read_only_at_start, state_dir_in

__all__ = [
    "NOT_UNICODE",
    "ActorSettings",
    "ActorSource",
    "ClusterSettings",
    "Config",
    "ConfigError",
    "HttpSettings",
    "RuntimeSettings",
    "actor_specs",
    "check_references",
    "decode",
    "durable_classes",
    "given_settings",
    "is_undecoded",
    "load_config",
    "load_journal_settings",
    "mailboxes_in",
    "read_only_at_start",
    "secret_variables",
    "state_dir_in",
    "unmet_needs",
    "with_given",
    "with_host_defaults",
]

_EXPORTS = {
    "_actors": "ActorSettings ActorSource with_host_defaults",
    "_given": "given_settings with_given",
    "_load": "load_config load_journal_settings",
    "_model": "ClusterSettings Config HttpSettings RuntimeSettings",
    "_problems": "ConfigError",
    "_references": "actor_specs check_references durable_classes secret_variables unmet_needs",
    "_text": "NOT_UNICODE decode is_undecoded",
    "_toml": "mailboxes_in read_only_at_start state_dir_in",
}

if not TYPE_CHECKING:
    __getattr__ = lazy_exports(__name__, _EXPORTS)
