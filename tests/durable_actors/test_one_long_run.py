"""An actor is one run for years. Each message must still be treated as a run of its own would be."""

import asyncio
from uuid import uuid4

import pytest
from pydantic import Field

from registry import Key
from runtime import Context, DurableActor, Limits, Role, ToolContext
from runtime.config import Config
from runtime.control import operations as ops
from runtime.durable_actors import _program
from runtime.model import ToolCall
from runtime.testing import ScriptedModel
from tests.durable_actors import shop
from tests.durable_actors.shop import Cart, CartState

pytestmark = pytest.mark.virtual_time

ALICE = Key("alice", "cart")


async def inbox(task: str, ctx: Context) -> str:
    return " ".join([await ctx.receive(timeout=10) for _ in range(2)])


async def tell_from_a_body(task: str, ctx: Context) -> str:
    await ctx.send("inbox", "hello")
    return "told"


async def tell_from_a_tool(ctx: ToolContext) -> str:
    """Say hello."""
    await ctx.send("inbox", "hello")
    return "told"


def with_one_call_id(request):
    return "told" if request.messages[-1].role == "tool" else ToolCall(id="0", name="tell_from_a_tool", arguments="{}")


@pytest.mark.parametrize("writer", [Role(body=tell_from_a_body), Role(tools=[tell_from_a_tool])], ids=["body", "tool"])
async def test_what_an_asked_agent_does_is_not_taken_for_a_repeat_of_the_last_messages(start, writer):
    async with start(roles={"inbox": Role(body=inbox), "writer": writer}, model=ScriptedModel(with_one_call_id)) as rt:
        run = await rt.submit("Listen.", role="inbox", id="inbox")
        for _ in range(2):
            assert await rt.actor(ALICE, Cart).call(Cart.consult, "Tell them.") == "told"
        assert (await run.result()).output == "hello hello"


async def test_no_model_call_is_kept_back_for_a_handler(start):
    async with start(limits=Limits(steps_per_run=1)) as rt:
        assert await rt.actor(ALICE, Cart).call(Cart.consult, "tea") == "about tea"


async def shout(task: str) -> str:
    return task.upper()


async def test_the_next_message_has_the_roles_of_a_reload(start):
    async with start() as rt:
        await rt.actor(ALICE, Cart).call(Cart.add, "tea")
        await rt.reload(Config(actors=shop.ACTORS, roles={"writer": Role(body=shout)}))
        assert await rt.actor(ALICE, Cart).call(Cart.consult, "tea") == "TEA"


class Forwarder(DurableActor[CartState]):
    async def buy(self) -> None:
        await self.ctx.step(shop.charge, "tea")
        await self.ctx.sleep(5)
        self.cast(Key("shop", "forwarder"), Forwarder.note)

    async def note(self) -> None:
        self.state.items.append("sold")


async def test_a_long_history_is_kept_while_its_message_is_unfinished(start, monkeypatch):
    monkeypatch.setattr(_program, "_MOST_ENTRIES", 0)
    async with start(actors=None, config=Config(actors={"forwarder": Forwarder})) as rt:
        await rt.actor(Key("alice", "forwarder"), Forwarder).cast(Forwarder.buy)
        await asyncio.sleep(1)
        await rt.reload(Config())
        await asyncio.sleep(10)
    async with start(actors={"forwarder": Forwarder}) as rt:
        await asyncio.sleep(100)
        assert (await rt.tree.operations.perform(ops.Inspect("shop/forwarder/0", prompts=True)))["state"] == {
            "items": '["sold"]'
        }
    assert shop.effects == {"tea": 1}


async def test_a_message_to_a_sessions_agents_is_not_for_its_actors(start):
    async with start(roles={"inbox": Role(body=inbox)}) as rt:
        await rt.actor(ALICE, Cart).cast(Cart.nap, 5)
        await rt.submit("Listen.", role="inbox", session="alice")
        await asyncio.sleep(1)
        assert await rt.tree.operations.perform(ops.Send(session="alice", text="hi")) == {"message": "sent to 1 agent"}


class Labelled(CartState):
    label: str = Field(default_factory=lambda: uuid4().hex)


class LabelledCart(DurableActor[Labelled]):
    async def buy(self) -> str:
        await self.ctx.step(shop.charge, self.state.label)
        await self.ctx.sleep(100)
        return self.state.label


async def test_a_replay_finds_the_default_that_a_new_field_was_given(start):
    async with start() as rt:
        await rt.actor(ALICE, Cart).call(Cart.add, "tea")
    async with start(actors={"cart": LabelledCart}) as rt:
        label = await rt.actor(ALICE, LabelledCart).call(LabelledCart.buy, timeout=200)
    assert shop.effects == {label: 1}
