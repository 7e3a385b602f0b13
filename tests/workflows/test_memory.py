import asyncio
import gc
import weakref

import pytest

from runtime import Context, Role, Runtime

pytestmark = pytest.mark.virtual_time


class Local:
    """Something that the code holds while it waits."""


async def nothing() -> None:
    pass


async def sleeping(ctx):
    await ctx.sleep("2d")


async def receiving_in_time(ctx):
    async with asyncio.timeout(86_400):
        await ctx.receive()


@pytest.mark.parametrize("wait", [sleeping, receiving_in_time])
async def test_a_parked_workflow_is_freed_without_the_garbage_collector(wait, request):
    async def flow(task: str, ctx: Context):
        held.extend(map(weakref.ref, (local := Local(), ctx._replay)))
        await ctx.step(nothing)
        await wait(ctx)
        return local

    held = []
    gc.disable()
    request.addfinalizer(gc.enable)
    async with Runtime(roles={"flow": Role(body=flow)}) as rt:
        await rt.submit("Wait.", role="flow")
        await asyncio.sleep(3600)
        assert [each() for each in held] == [None, None]
