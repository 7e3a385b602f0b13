"""The supervisor of a fixed, ordered list of children."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, Unpack

from actors import SHUTDOWN, Reason, Ref, StartFailed, Stop
from actors.lowlevel import process_of
from registry import Key
from supervisors._base import BaseSupervisor, TooManyRestarts, wait_for_all
from supervisors._child import Child, ChildError
from supervisors._restarts import RestartBudget
from supervisors._spec import SUPERVISOR_DEFAULTS, ChildOptions, ChildSpec, bad_option, not_a_spec

Strategy: TypeAlias = Literal["one_for_one", "one_for_all", "rest_for_one"]
AutoShutdown: TypeAlias = Literal["never", "any_significant", "all_significant"]


class Supervisor(BaseSupervisor):
    """Starts its children in order, each after the one before has finished `init`, and stops them in reverse."""

    def __init__(
        self,
        children: Sequence[ChildSpec[Any]] = (),
        strategy: Strategy = "one_for_one",
        intensity: RestartBudget | None = None,
        auto_shutdown: AutoShutdown = "never",
    ) -> None:
        super().__init__(intensity or RestartBudget())
        _check(children, strategy, auto_shutdown)
        self._specs = children
        self._strategy = strategy
        self._auto_shutdown = auto_shutdown
        self._significant: dict[Child, None] = {}  # Those that are up, or will be again.

    @classmethod
    def spec(
        cls,
        key: Key | None = None,
        children: Iterable[ChildSpec[Any]] = (),
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 3,
        max_seconds: float = 5.0,
        auto_shutdown: AutoShutdown = "never",
        **options: Unpack[ChildOptions],
    ) -> ChildSpec[Self]:
        """Describe a supervisor. After more than `max_restarts` in `max_seconds` it stops its children and exits."""
        children = tuple(children)
        _check(children, strategy, auto_shutdown)
        args = (children, strategy, RestartBudget(max_restarts, max_seconds), auto_shutdown)
        return ChildSpec(cls, key, args, **(SUPERVISOR_DEFAULTS | options))

    def describe(self) -> Mapping[str, object]:
        return {**super().describe(), "strategy": self._strategy}

    async def init(self) -> None:
        try:
            for spec in self._specs:
                await self._start_declared(Child(self, spec, _id_of(spec)))
        except BaseException:
            if self.ref.alive:
                await self._stop_children()
            raise

    async def _start_declared(self, child: Child) -> None:
        self._children[child.id] = child
        try:
            child.start()
            await self._started(child)
        except (StartFailed, ChildError) as error:
            if not _is_ignore(error):
                raise Stop(Reason("shutdown", "failed_to_start_child", error)) from error

    async def _started(self, child: Child) -> Ref[Any]:
        self._track(child)
        return await child.wait_started()

    def _track(self, child: Child) -> None:
        if child.spec.significant:
            self._significant[child] = None

    # Requests

    def _admit(self, spec: ChildSpec[Any]) -> Child:
        if spec.significant and self._auto_shutdown == "never":
            raise ChildError("invalid", f"a significant child needs auto_shutdown, which {self.ref.name} has off")
        child = Child(self, spec, _id_of(spec))
        if (present := self._children.get(child.id)) is None:
            child.on_trial = True
            return child
        if present.phase == "stopped":
            raise ChildError("already_present", f"{child.name} is stopped; use restart_child or delete_child")
        raise ChildError("already_started", f"{child.name} is already started", _ref_of(present))

    def _find(self, which: Hashable) -> Child | None:
        return self._child_at(process_of(which)) if isinstance(which, Ref) else self._children.get(which)

    async def _answer_when_started(self, child: Child) -> Ref[Any] | None:
        if self._strategy != "one_for_one":  # A restart of its siblings must not begin halfway through.
            return await self._started(child)
        self._track(child)
        return await super()._answer_when_started(child)

    async def _terminate_child(self, which: Hashable) -> None:
        if self._strategy == "one_for_one":
            await super()._terminate_child(which)
        else:
            child = self._known(which)
            dependants = self._waiting_for(child)
            await wait_for_all([child.stop()])
            for each in dependants:  # As in OTP, they stay down until they are asked for, or their group restarts.
                each.stop()
            await self._resume(child)

    def _waiting_for(self, child: Child) -> list[Child]:
        """Under rest_for_one, the children that are down only because this one's restart has failed."""
        down = [each for each in self._children.values() if each.phase in ("pending", "exited")]
        if self._strategy != "rest_for_one" or down[:1] != [child] or child.up_since is not None:
            return []
        return [each for each in down[1:] if each.phase == "pending"]

    async def _restore(self, spec: ChildSpec[Any]) -> None:
        child = self._admit(spec)
        child.start("restarting")
        self._children[child.id] = child

    async def _reorder(self, ids: Sequence[Hashable]) -> None:
        self._children = {id: self._children[id] for id in ids if id in self._children} | self._children

    async def _recycle(self, child: Child) -> Ref[Any]:
        if self._strategy == "one_for_one":
            self._track(child)
            return await super()._recycle(child)
        await self._restart(child)
        if child.phase == "running":
            return child.process.ref
        if child.phase == "pending":
            raise ChildError("restarting", f"{child.name} has stopped, and is waiting for a sibling to start")
        raise StartFailed(child.name, child.process.exit_reason)

    # Ends and restarts

    def _child_stopped(self, child: Child) -> None:
        failed_trial = child.on_trial and child.up_since is None and not child.restarts
        child.on_trial = False
        self._significant.pop(child, None)
        restartable = self._me.alive and child.spec.restart != "temporary" and _id_of(child.spec) is not None
        if not restartable or (failed_trial and not child.process.ignored):
            self._forget(child)

    def _drop(self, child: Child) -> None:
        super()._drop(child)
        self._significant.pop(child, None)

    def _child_finished(self, child: Child) -> None:
        if child.spec.significant and (self._auto_shutdown == "any_significant" or not self._significant):
            cause = child.process.exit_reason.exception  # Giving up is a fault, which must not pass for a clean end.
            raise Stop(Reason("shutdown", exception=cause) if isinstance(cause, TooManyRestarts) else SHUTDOWN)

    async def _restart(self, child: Child) -> None:
        if self._strategy != "one_for_one":
            group = list(self._children.values())
            if self._strategy == "rest_for_one":
                group = group[group.index(child) :]
            for sibling in reversed([each for each in group if each is child or not each.kept]):
                temporary = sibling.spec.restart == "temporary"
                await wait_for_all([sibling.stop("stopping" if temporary else "recycling")])
        await self._resume(child)

    async def _resume(self, child: Child) -> None:
        if self._strategy == "one_for_one":
            await super()._resume(child)
            return
        down = [each for each in self._children.values() if each.phase == "pending"]
        if self._strategy == "one_for_all" and any(each.alarm for each in down):
            return
        for each in down:
            if each.alarm is not None:
                return
            each.start("restarting")
            try:
                await self._started(each)
            except (StartFailed, ChildError) as error:
                if not _is_ignore(error):
                    return  # The failure is in the mailbox, and is handled like any other exit.

    async def _stop_children(self) -> None:
        await self._let_starts_finish()
        for child in reversed(list(self._children.values())):
            await wait_for_all([child.stop()])


def _id_of(spec: ChildSpec[Any]) -> Hashable:
    return spec.key if spec.id is None else spec.id


def _ref_of(child: Child) -> Ref[Any] | None:
    return None if child.phase == "pending" else child.process.ref


def _is_ignore(error: Exception) -> bool:
    return isinstance(error, ChildError) and error.kind == "ignored"


def _check(children: Sequence[ChildSpec[Any]], strategy: str, auto_shutdown: str) -> None:
    if strategy not in ("one_for_one", "one_for_all", "rest_for_one"):
        raise bad_option("strategy", "one_for_one, one_for_all or rest_for_one", strategy)
    if auto_shutdown not in ("never", "any_significant", "all_significant"):
        raise bad_option("auto_shutdown", "never, any_significant or all_significant", auto_shutdown)
    ids: set[Hashable] = set()
    for child in children:
        if not isinstance(child, ChildSpec):
            raise not_a_spec(child)
        if child.significant and auto_shutdown == "never":
            raise bad_option("auto_shutdown", "any_significant or all_significant with a significant child", "never")
        if (id := _id_of(child)) in ids and id is not None:
            raise ValueError(f"two children are called {id}; give each its own key or id")
        ids.add(id)
