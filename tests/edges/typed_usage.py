"""Checked by mypy, never run. Each `type: ignore` marks a mistake that it must go on catching."""

from typing import assert_type

import pykka

from actors import PykkaActor, Ref, threaded
from supervisors import ChildSpec, Portal, supervise


class Store(pykka.ThreadingActor):
    def read(self, row: int) -> str:
        return str(row)


class Other(pykka.ThreadingActor):
    def ping(self) -> None:
        pass


async def pykka_calls() -> None:
    async with supervise(ChildSpec(threaded(Store))) as store:
        assert_type(await store.call(threaded(Store.read), 7), str)
        await store.call(threaded(Store.read), "seven")  # type: ignore[arg-type]
        await store.call(threaded(Other.ping))  # type: ignore[arg-type]


async def double(n: int) -> int:
    return 2 * n


def portal_calls() -> None:
    with Portal(supervise(ChildSpec(threaded(Store)))) as portal:
        assert_type(portal.value, Ref[PykkaActor[Store]])
        assert_type(portal.call(double, 1), int)
        portal.call(double, "one")  # type: ignore[call-overload]
