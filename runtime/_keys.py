"""Keys of the runtime's own actors. Their roles start with an underscore, which users' roles may not."""

from registry import Key

RUNTIME_SESSION = "_runtime"


def system_key(name: str, session: str = RUNTIME_SESSION) -> Key:
    return Key(session, f"_{name}", 0)
