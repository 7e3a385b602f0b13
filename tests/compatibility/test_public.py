from pathlib import Path

from tests.compatibility.surface import surface


def lines(name):
    return set(Path(__file__).with_name(name).read_text().splitlines())


def test_nothing_public_is_removed_and_nothing_is_added_by_accident():
    pinned, present = lines("public.txt"), set(surface())
    assert sorted(pinned - present) == [], "users rely on these"
    assert sorted(present - pinned) == [], "if these are meant to be public for ever, pin them: see surface.py"


def test_no_released_line_is_lost_when_the_list_is_made_again():
    assert sorted(lines("released.txt") - lines("public.txt")) == []
