"""The instants that a schedule names, and what is refused as a schedule."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest

from runtime.config import ConfigError, load_config
from runtime.schedules._timing import Timing

# Each change of the clocks in 2027, as a UTC instant.
CHANGES = [
    ("Europe/Paris", "2027-03-28T01:00"),
    ("Europe/Paris", "2027-10-31T01:00"),
    ("America/New_York", "2027-03-14T07:00"),
    ("America/New_York", "2027-11-07T06:00"),
    ("Australia/Lord_Howe", "2027-10-02T15:30"),
    ("Australia/Lord_Howe", "2027-04-03T15:00"),
    ("America/Santiago", "2027-09-05T04:00"),  # at midnight
    ("America/Santiago", "2027-04-04T03:00"),
]
EXPRESSIONS = {
    "0 2 * * *": ({0}, {2}),
    "30 1 * * *": ({30}, {1}),
    "15,45 0-3,23 * * *": ({15, 45}, {0, 1, 2, 3, 23}),
    "*/15 2,3 * * *": ({0, 15, 30, 45}, {2, 3}),
    "0 */2 * * *": ({0}, set(range(0, 24, 2))),
    "45 * * * *": ({45}, None),
    "*/20 * * * *": ({0, 20, 40}, None),
}


def utc(text):
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def by_watching_a_clock(zone, minutes, hours, start, end):
    """Each minute, look at a wall clock. With named hours, fire if it has first reached or passed a named time."""

    def wall(at):
        return int(at + datetime.fromtimestamp(at, ZoneInfo(zone)).utcoffset().total_seconds()) // 60

    highest = wall(start)
    for at in range(int(start) + 60, int(end) + 1, 60):
        reached = range(highest + 1, wall(at) + 1) if hours else [wall(at)]
        if any(each % 60 in minutes and (not hours or each // 60 % 24 in hours) for each in reached):
            yield at
        highest = max(highest, wall(at))


@pytest.mark.parametrize(("zone", "change"), CHANGES)
def test_across_a_change_of_the_clocks_the_next_instant_is_right_from_any_moment(zone, change):
    start, end = utc(change) - 4 * 3600, utc(change) + 27 * 3600
    offsets = [datetime.fromtimestamp(utc(change) + step, ZoneInfo(zone)).utcoffset() for step in (-1, 0)]
    assert offsets[0] != offsets[1]
    for cron, (minutes, hours) in EXPRESSIONS.items():
        timing, expected = Timing(cron, None, zone), list(by_watching_a_clock(zone, minutes, hours, start, end))
        assert timing.latest(start, end, 1000) == expected, cron
        for after in range(int(start), int(start) + 6 * 3600, 450):
            assert timing.next(after + 0.5) == next(each for each in expected if each > after), (cron, after)


def test_after_years_it_finds_the_latest_instants_without_walking_through_the_rest():
    now = utc("2027-06-01T12:00:30")
    assert Timing("* * * * *", None, "Europe/Paris").latest(0, now, 2) == [now - 90, now - 30]
    assert Timing(None, 1, "UTC").latest(0, now, 2) == [now - 1, now]
    assert Timing("0 0 29 2 *", None, "UTC").latest(0, now, 1) == [utc("2024-02-29T00:00")]


def load(tmp_path, lines):
    (tmp_path / "beamtree.toml").write_text(f'[schedules.nightly]\ntask = "Go."\n{lines}')
    return load_config(tmp_path / "beamtree.toml").schedules["nightly"]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        ('cron = " 0  2 * *  mon-Fri "\ntimezone = "Asia/Tokyo"', "At 02:00 on Monday through Friday (Asia/Tokyo)"),
        ('cron = "@daily"', "At 00:00 every day (UTC)"),
        ('every = "1h 30m"', "Every 90 minutes"),
        ("every = 3600", "Every hour"),
    ],
)
def test_a_schedule_is_put_into_words(tmp_path, lines, words):
    schedule = load(tmp_path, lines)
    assert Timing(schedule.cron, schedule.every, schedule.timezone).in_words() == words


@pytest.mark.parametrize(
    ("lines", "problem"),
    [
        ('cron = "0 25 * * *"', "nightly.cron: '0 25 * * *' has a bad hour; write * or 0-23"),
        ('cron = "0 2 30 2 *"', "has a bad day-of-month; write * or 1-31 or L, and a day that the month has"),
        ('cron = "0 2 ? * MON"', "has a bad day-of-month"),
        ('cron = "0 2 */20 * 1#2"', "never fires"),
        ('cron = "*/5 * * * * *"', "does not have five fields"),
        ('cron = ""', "does not have five fields"),
        (f'cron = "{"1," * 600}1 * * * *"', "at most 1,000 characters"),
        ('every = "1d"\ntimezone = "europe/pariss"', "nightly.timezone: there is no time zone 'europe/pariss'; did"),
        ('every = "1d"\ntimezone = "New York"', "did you mean 'America/New_York'?"),
        ('every = "1d"\ntimezone = "GMT+2"', 'name one such as "Europe/Paris"'),
        ('every = "1d"\ntimezone = "Europe"', "there is no time zone 'Europe'"),
        ('every = "1d"\ntimezone = "../Paris"', "there is no time zone"),
        ('every = "1d"\ntimezone = ""', "there is no time zone"),
        ('every = "500ms"', "nightly.every: it must be whole seconds"),
        ("every = 1e30", "to 10 years"),
        ('every = "soon"', "is not a duration"),
        ("", "give it either cron"),
        ('every = 5\ncron = "@daily"', "give it either cron"),
        ('every = 5\nrole = "writr"', "nightly.role: there is no role 'writr'; did you mean 'writer'?"),
        ('every = 5\nteam = "defalt"', "nightly.team: there is no team 'defalt'; did you mean 'default'?"),
        ('every = 5\nrole = "writer"\nteam = "default"', "both a role and a team; keep one"),
        ('every = 5\noverlap = "que"', "did you mean 'queue'?"),
        ('every = 5\nsession = "_mine"', "the runtime's own"),
        ("every = 5\n[limits]\ntask_chars = 2", "task"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_schedule_is_named_with_the_remedy(tmp_path, lines, problem):
    with pytest.raises(ConfigError) as refusal:
        load(tmp_path, lines)
    [found] = refusal.value.problems
    assert problem in found
    assert "schedules.nightly" in found
