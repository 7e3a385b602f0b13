"""The supervisor of children that come and go."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Self, Unpack

from actors import Reason, Ref
from actors.lowlevel import exits_held, process_of
from registry import Key
from registry.lowlevel import table_of
from supervisors._base import BaseSupervisor, wait_for_all
from supervisors._child import Child, ChildError
from supervisors._restarts import RestartBudget
from supervisors._spec import SUPERVISOR_DEFAULTS, ChildOptions, ChildSpec, bad_option


class DynamicSupervisor(BaseSupervisor):
    """Starts empty. Its children start, restart and stop side by side, and one that has stopped is forgotten."""

    def __init__(self, intensity: RestartBudget | None = None, max_children: int | None = None) -> None:
        super().__init__(intensity or RestartBudget())
        self._max_children = max_children

    @classmethod
    def spec(
        cls,
        key: Key | None = None,
        *,
        max_restarts: int = 3,
        max_seconds: float = 5.0,
        max_children: int | None = None,
        **options: Unpack[ChildOptions],
    ) -> ChildSpec[Self]:
        if max_children is not None and max_children < 0:
            raise bad_option("max_children", "0 or more, or None", max_children)
        args = (RestartBudget(max_restarts, max_seconds), max_children)
        return ChildSpec(cls, key, args, **(SUPERVISOR_DEFAULTS | options))

    def describe(self) -> Mapping[str, object]:
        return {**super().describe(), "strategy": "dynamic"}

    def _admit(self, spec: ChildSpec[Any]) -> Child:
        if spec.significant:
            raise ChildError("invalid", "a DynamicSupervisor has no significant children; use a Supervisor")
        if self._max_children is not None and len(self._children) >= self._max_children:
            raise ChildError("max_children", f"{self.ref.name} already has its {self._max_children} children")
        return Child(self, spec)

    async def _launch(self, spec: ChildSpec[Any], known_as: Hashable) -> None:
        child = self._children[known_as] = Child(self, spec, known_as)
        child.start("restarting")  # Nobody waits for this start, so a failure is retried like a crash.
        child.restarts = 0

    async def _stop_launched(self, known_as: Hashable, reason: Reason) -> None:
        if child := self._children.get(known_as):
            child.stop(reason=reason)

    def _find(self, which: Hashable) -> Child | None:
        if isinstance(which, Key):
            return self._child_at(table_of(self._registry).get(which))
        return self._child_at(process_of(which)) if isinstance(which, Ref) else None

    def _child_stopped(self, child: Child) -> None:
        self._forget(child)

    async def _stop_children(self) -> None:
        await self._let_starts_finish()
        with exits_held(self._me.node):  # Each child hears from its supervisor before it hears of a linked sibling.
            stopping = [child.stop() for child in list(self._children.values())]
        await wait_for_all(stopping)
