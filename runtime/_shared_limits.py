"""Joins the providers' dispatchers to the replicas: each takes a share of the limits, and all keep one's pause."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping

from runtime._signals import Latch
from runtime.journal import MISSED
from runtime.providers import Dispatchers, Share
from runtime.replicas import Replicas

_PAUSES, _PAUSES_WANTED = "pauses", "pauses_wanted"
_CAUSE = "a Retry-After to another replica, whose error is in its log as provider.fault"
_WORTH_TELLING = 0.05  # seconds; each 429 of a burst lengthens the pause a little
_PER_NOTICE = 50
_ANSWER_WITHIN = 1.0
_IN_USE_FOR = 5.0


class SharedLimits:
    """This replica's share of each provider's limits, and the pauses that all replicas keep.

    A replica that is `lasting`, and does not drain, counts for all its providers; any other for those in use.

    A pause travels as the seconds that are left, so no clocks are compared. Only the replica that a server paused
    tells all the others; the rest pass it on to one that asks, as each does whenever it may have missed a notice.
    """

    def __init__(self, dispatchers: Dispatchers, replicas: Replicas, *, lasting: bool) -> None:
        self._dispatchers = dispatchers
        self._replicas = replicas
        self._lasting = lasting
        self._now = asyncio.get_running_loop().time
        self._paused_until: dict[str, float] = {}  # by scope, also of providers that are yet to be used here
        self._informed = Latch()
        self._is_listed = self._may_have_missed = False
        dispatchers.on_use, dispatchers.on_pause = self._review, self._tell
        replicas.on_heartbeat.append(self._after_heartbeat)
        replicas.notices.listen(_PAUSES, self._hear)
        replicas.notices.listen(_PAUSES_WANTED, self._answer)
        replicas.notices.listen(MISSED, lambda: setattr(self, "_may_have_missed", True))  # a heartbeat follows

    def _after_heartbeat(self, lapsed: bool) -> None:
        replicas = self._replicas
        has_company = any(each.limits for each in replicas.others.values())
        if has_company and not self._is_listed:
            self._dispatchers.held_until = self._informed  # the runs that it resumes must not call during a pause
            asyncio.get_running_loop().call_later(_ANSWER_WITHIN, self._informed.set)
        if has_company and (lapsed or self._may_have_missed):
            replicas.notices.send(None, _PAUSES_WANTED, replicas.own.name)
        self._is_listed, self._may_have_missed = True, False
        self._review()

    def _review(self) -> None:
        counts_for_all = self._lasting and not self._replicas.own.draining
        self._replicas.update(limits=self._dispatchers.scopes(None if counts_for_all else _IN_USE_FOR))
        self._dispatchers.divide(self._share_of)
        self._paused_until = {scope: until for scope, until in self._paused_until.items() if until > self._now()}
        self._dispatchers.pause(self._pauses(), _CAUSE)

    def _share_of(self, scope: str) -> Share:
        others = [name for name, each in self._replicas.others.items() if scope in each.limits]
        return Share(len(others) + 1, sum(name < self._replicas.own.name for name in others))

    def _pauses(self) -> dict[str, float]:
        now = self._now()
        return {scope: until - now for scope, until in self._paused_until.items() if until > now}

    def _lengthen(self, scope: str, seconds: float) -> bool:
        until = self._now() + seconds
        if is_longer := until > self._paused_until.get(scope, self._now()) + _WORTH_TELLING:
            self._paused_until[scope] = until
        return is_longer

    def _tell(self, scope: str, seconds: float) -> None:
        if self._lengthen(scope, seconds):
            self._send(None, {scope: seconds})

    def _answer(self, asker: str) -> None:
        """Even with none, since a replica that starts waits to hear."""
        if asker != self._replicas.own.name:
            pauses = sorted(self._pauses().items(), key=lambda each: len(each[0]))  # accounts' keys last
            for start in range(0, len(pauses) or 1, _PER_NOTICE):
                self._send(asker, dict(pauses[start : start + _PER_NOTICE]))

    def _send(self, to: str | None, pauses: Mapping[str, float]) -> None:
        self._replicas.notices.send_or_drop(to, _PAUSES, self._replicas.own.name, pauses)

    def _hear(self, sender: str, pauses: Mapping[str, float]) -> None:
        if sender != self._replicas.own.name:
            self._dispatchers.pause(
                {scope: left for scope, left in pauses.items() if self._lengthen(scope, left)}, _CAUSE
            )
            self._informed.set()
