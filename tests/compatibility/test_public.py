from pathlib import Path

from tests.compatibility.surface import surface


def test_nothing_public_is_removed_and_nothing_is_added_by_accident():
    pinned, present = set(Path(__file__).with_name("public.txt").read_text().splitlines()), set(surface())
    assert sorted(pinned - present) == [], "users rely on these"
    assert sorted(present - pinned) == [], "if these are meant to be public for ever, pin them: see surface.py"
