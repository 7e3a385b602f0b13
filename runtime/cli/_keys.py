"""Keys as people type them. The registry's own parser would load the kernel."""

from __future__ import annotations


def split_key(text: str) -> tuple[str, str, int] | None:
    parts = text.rsplit("/", 2)
    return (parts[0], parts[1], int(parts[2])) if len(parts) == 3 and parts[2].isdecimal() else None
