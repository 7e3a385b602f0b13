"""Where a run that began as a copy of another came from. It is stored, so a field may be added but never changed."""

from __future__ import annotations

from typing import Literal

from runtime._values import Value


class Origin(Value):
    """Where a retry or a fork came from.

    Attributes:
        run: The run that it was copied from.
        step: Before which a fork was cut.
        first: The oldest run of its lineage.
        first_session: That run's session.
        retried: The run that it is a retry of, through any number of retries.
        guarded: The names of the calls that need approval, since a related run made such calls that it lacks.
    """

    kind: Literal["retry", "fork"]
    run: str
    step: str | None = None
    first: str
    first_session: str | None = None
    retried: str | None = None
    guarded: tuple[str, ...] = ()
