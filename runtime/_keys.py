"""Keys of the runtime's own actors. Their roles start with an underscore, which users' roles may not."""

import sys

from registry import Key
from registry.lowlevel import UNNAMED

RUNTIME_SESSION = "_runtime"
APP_SESSION = "app"  # of the actors that the config names


def system_key(name: str, session: str = RUNTIME_SESSION) -> Key:
    return Key(session, sys.intern(f"_{name}"), 0)


def is_system_key(key: Key) -> bool:
    return key.role.startswith("_") and key.session != UNNAMED


ROOT = system_key("root")
ACTORS = system_key("actors")
