"""The conversation that a session keeps from one run to the next."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping

from runtime._attachment import blob_name
from runtime._call_ids import apart_from
from runtime._values import Value
from runtime.agents._file_use import Versions
from runtime.model import Message

TURN_PREFIX = "turn/"
NO_PARTS: frozenset[str] = frozenset()  # shared, since even an empty set takes 216 bytes


class Turn(Value):
    """What one run adds to its session's conversation.

    Its own role sees it in `full`, tool calls and all; other roles, which may lack those tools, in `brief`.
    """

    role: str | None = None
    run: str | None = None
    brief: tuple[Message, ...]
    full: tuple[Message, ...] = ()
    sums_up: int = 0
    """It opens with a summary that takes the place of the turns up to this one."""
    arrived: float = 0
    shows_handle: bool | None = None
    omitted: frozenset[str] = NO_PARTS
    """Parts of the conversation so far that a server refused."""
    known_files: Versions | None = None
    """The versions of the files that `full` shows."""


class Conversation:
    """A session's turns, by number. Each change returns the session values to store."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._turns = turns_in(values)
        self.shows_handle = any(
            names_a_handle(turn.full) if turn.shows_handle is None else turn.shows_handle
            for turn in self._turns.values()
        )

    @property
    def last(self) -> int:
        return next(reversed(self._turns), 0)

    @property
    def omitted(self) -> frozenset[str]:
        return NO_PARTS.union(*(turn.omitted for turn in self._turns.values())) or NO_PARTS

    def blob_names(self) -> set[str]:
        """The names of the attachments that its turns refer to."""
        messages = (message for turn in self._turns.values() for message in turn.full or turn.brief)
        return {blob_name(each) for message in messages for each in message.attachments}

    def turns(self, until: int) -> tuple[tuple[int, Turn], ...]:
        """The turns up to `until`, and any later one that has since taken the place of some, in order of arrival."""
        arrived = sorted(self._turns.items(), key=lambda each: each[1].arrived)
        return tuple((number, turn) for number, turn in arrived if number <= until or (until and turn.sums_up))

    def as_seen(self, until: int) -> dict[str, str]:
        """The session values of what `turns` gives, but of a turn after `until` only its summary."""
        turns = {number: turn for number, turn in self._turns.items() if number <= until}
        for turn in (each for number, each in self._turns.items() if number > until > 0 and each.sums_up):
            turns = {min(turn.sums_up, until): Turn(brief=turn.brief[:2])} | turns
        return {turn_name(number): turn.model_dump_json() for number, turn in turns.items()}

    def known_files(self, role: str, until: int) -> Versions:
        """The versions that a role last read or wrote in the turns up to `until`."""
        turns = (turn for number, turn in self._turns.items() if number <= until and turn.role == role)
        return {path: version for turn in turns for path, version in (turn.known_files or {}).items()}

    def remove(self, runs: Container[str | None]) -> dict[str, str | None]:
        """Empty the turns of these runs. Each keeps its number, which agents refer to."""
        emptied = {n: Turn(brief=(), arrived=turn.arrived) for n, turn in self._turns.items() if turn.run in runs}
        self._turns |= emptied
        return {turn_name(number): turn.model_dump_json() for number, turn in emptied.items()}

    def supersede(self, runs: Container[str | None], turn: Turn) -> dict[str, str | None]:
        """As `remove`, for runs whose work `turn` tells again. One stays if only it has an answer, or a summary."""
        earlier = (each for each in self._turns.values() if each.run and each.run in runs)
        return self.remove(
            {x.run for x in earlier if x.sums_up <= turn.sums_up and _has_answer(x) <= _has_answer(turn)}
        )

    def add(self, turn: Turn, *, most: int, saw: int = 0) -> dict[str, str | None]:
        """Add a turn, and drop those that it sums up or pushes out. It follows those it `saw`, whatever the clock."""
        arrived = max([turn.arrived, *(each.arrived for number, each in self._turns.items() if number <= saw)])
        self.shows_handle |= bool(turn.shows_handle)
        number = self.last + 1
        dropped = [old for old in self._turns if old <= max(turn.sums_up, number - most)]
        for old in dropped:
            del self._turns[old]
        # Runs that overlap in one session choose their call ids without seeing each other's.
        full = apart_from((message for earlier in self._turns.values() for message in earlier.full), turn.full)
        self._turns[number] = turn = turn.model_copy(update={"full": full, "arrived": arrived})
        return {**{turn_name(old): None for old in dropped}, turn_name(number): turn.model_dump_json()}


def messages_in(turns: Iterable[tuple[int, Turn]], role: str, until: int) -> list[Message]:
    """The messages of the turns, as that role sees them."""
    return [each for n, turn in turns for each in (turn.full if turn.role == role and n <= until else turn.brief)]


def _has_answer(turn: Turn) -> bool:
    return not says_no_answer(turn.brief[-1].text)


def no_answer_text(status: str, *, interrupted: bool, called_tools: bool) -> str:
    """What a turn has in the place of an answer."""
    ended = "was interrupted by a later message" if interrupted else f"ended, {status}"
    tools = " Tools were called, and what they did stays done." if called_tools else ""
    return f"[This turn {ended}, with no answer.{tools}]"


def says_no_answer(text: str) -> bool:
    return text.startswith(("[This turn ended, ", "[This turn was interrupted by "))


def turns_in(values: Mapping[str, str]) -> dict[int, Turn]:
    """The turns among a session's values, by number."""
    stored = ((name, value) for name, value in values.items() if name.startswith(TURN_PREFIX))
    return {int(name.removeprefix(TURN_PREFIX)): Turn.model_validate_json(value) for name, value in stored}


def turn_name(number: int) -> str:
    return f"{TURN_PREFIX}{number:012}"


def names_a_handle(messages: Iterable[Message]) -> bool:
    """Whether any points to a large output. It is for what format 1 stored, which has no `shows_handle`."""
    return any("read_output(handle=" in message.text for message in messages)


def briefing(text: str | None) -> list[Message]:
    """Material to read before the task. It has an answer, since some servers insist that the speakers alternate."""
    return [Message(role="user", text=text), Message(role="assistant", text="Understood.")] if text else []


def summary_briefing(summary: str | None) -> list[Message]:
    return briefing(summary and f"A summary of the conversation and of your work so far:\n\n{summary}")
