"""An actor over months: out of memory, through retention, and through releases of its code."""

import asyncio
import gc
import sqlite3
import weakref
from contextlib import closing

import pytest
from pydantic import BaseModel, SecretStr

from registry import Key
from runtime import BeamtreeError, DurableActor, Limits, Role, Runtime
from runtime.config import Config, ConfigError
from runtime.control import OfflineOperations
from runtime.control import operations as ops
from runtime.durable import Run
from runtime.durable_actors import _program, _run
from runtime.journal import JournalSettings, Put
from tests.durable_actors import shop
from tests.durable_actors.shop import Cart, CartState, Tally, charge

pytestmark = pytest.mark.virtual_time

ALICE = Key("alice", "cart")


def count_rows(folder, *tables):
    with closing(sqlite3.connect(folder / "journal.sqlite3")) as db:
        return [db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables]


async def test_an_idle_actor_leaves_memory_and_can_still_be_looked_at_killed_and_restarted(start):
    async with start() as rt:
        perform, cart = rt.tree.operations.perform, rt.actor(ALICE, Cart)
        await cart.call(Cart.add, "secret tea")
        await cart.call(Cart.add_later, "1d", "secret jam")
        for in_memory in (True, False):
            assert (ALICE in rt.registry) == bool(rt.tree.sessions.directory.sessions) == in_memory
            [row] = (await perform(ops.Dump(role="cart", stuck_after=0)))["actors"]
            assert (row["type"], row["status"], row["stuck"], row["timers"]) == ("Cart", "idle", False, 1)
            inside = await perform(ops.Inspect(str(ALICE), prompts=True))
            assert inside["state"] == {"items": '["secret tea"]'}
            assert inside["timers"][0].startswith('add("secret jam") at 2027-01-16 12:00')
            assert "secret" not in str(await perform(ops.Inspect(str(ALICE))))
            await asyncio.sleep(40)
        for command in [ops.Kill, ops.Restart] * 4:
            await perform(command(str(ALICE)))
            await asyncio.sleep(10)
        assert await cart.call(Cart.items) == ["secret tea"]


async def test_unhandled_messages_show_in_dump_and_inspect(start):
    async with start() as rt:
        await rt.actor(ALICE, Cart).cast(Cart.nap, 1000)
        await rt.actor(ALICE, Cart).cast(Cart.add, "tea")
        for wait in (1, 40):
            await asyncio.sleep(wait)
            inside = await rt.tree.operations.perform(ops.Inspect(str(ALICE)))
            row = inside["actor"]
            assert (row["status"], row["handler"], row["mailbox"], row["capacity"]) == ("sleeping", "nap", 2, 5)
            assert [each["handler"] for each in inside["messages"]] == ["nap", "add"]
        assert ALICE not in rt.registry


async def test_an_offline_dump_tells_an_idle_actor_from_one_with_messages(start, tmp_path):
    async with start() as rt:
        await rt.actor(Key("bob", "cart"), Cart).call(Cart.add, "tea")
        await asyncio.sleep(100)
        await rt.actor(ALICE, Cart).cast(Cart.nap, 1000)
        await rt.actor(ALICE, Cart).cast(Cart.add, "tea")
    rows = (await OfflineOperations(JournalSettings(), tmp_path).perform(ops.Dump()))["actors"]
    assert [(x["session"], x["status"], x["handler"], x["mailbox"], x["stuck"]) for x in rows] == [
        ("bob", "idle", None, 0, False),
        ("alice", "sleeping", "nap", 2, False),
    ]


async def test_storage_does_not_grow_with_the_messages(start, tmp_path, monkeypatch):
    monkeypatch.setattr(_program, "_MOST_ENTRIES", 30)
    monkeypatch.setattr(_run, "_IDS_KEPT", 10)
    for day in range(3):
        async with start() as rt:
            tally = rt.actor(Key("s", "tally"), Tally)
            await asyncio.sleep(70)
            for n in range(50):
                assert await tally.call(Tally.bump, id=f"{day}/{n}") == 50 * day + n + 1
            assert await tally.call(Tally.bump, id=f"{day}/0") == 50 * day + 1
        runs, entries, ids = count_rows(tmp_path, "runs", "entries", "messages")
        assert (runs, ids) == (1, 50)
        assert entries < 40


async def test_retention_leaves_a_live_actor_and_removes_one_that_has_ended(start, tmp_path):
    config = Config(journal=JournalSettings(max_age=60))
    async with start(config=config) as rt:
        cart = rt.actor(ALICE, Cart)
        await cart.call(Cart.add, "tea")
        await cart.call(Cart.add_later, 700, "from a timer")
        await cart.cast(Cart.nap, 600)
        await cart.cast(Cart.add, "unread")
        await rt.actor(Key("bob", "cart"), Cart).call(Cart.close)
        await asyncio.sleep(500)
        assert [run.session for run in await rt.runs()] == ["alice"]
        await asyncio.sleep(500)
        assert await cart.call(Cart.items) == ["tea", "nap", "unread", "from a timer"]
        assert await rt.actor(Key("bob", "cart"), Cart).call(Cart.add, "jam") == 1


async def test_an_actor_is_heard_again_after_retention_has_removed_its_session(start):
    async with start(config=Config(journal=JournalSettings(max_age=60))) as rt:
        await rt.actor(ALICE, Cart).call(Cart.forward, "shop", ["tea"])
        await rt.actor(ALICE, Cart).call(Cart.close)
        await asyncio.sleep(500)
        await rt.tree.sessions.directory.environment.journal.commit(None, Put("alice", "without a lease", "1"))
        await rt.actor(ALICE, Cart).call(Cart.forward, "shop", ["jam"])
        await asyncio.sleep(1)
        assert await rt.actor(Key("shop", "cart"), Cart).call(Cart.items) == ["tea", "jam"]


class Basket(BaseModel):
    counts: dict[str, int] = {}


class Renamed(DurableActor[Basket]):
    async def add(self, item: str) -> int:
        self.state.counts[item] = self.state.counts.get(item, 0) + 1
        return sum(self.state.counts.values())


class Migrated(Renamed):
    state_version = 2

    @classmethod
    def migrate(cls, stored, version):
        return {"counts": {item: stored["items"].count(item) for item in stored["items"]}}


class BadlyMigrated(Migrated):
    @classmethod
    def migrate(cls, stored, version):
        return stored["missing"]


class Numbers(BaseModel):
    items: list[int] = []


class Retyped(DurableActor[Numbers]):
    async def add(self, item: str) -> int:
        return 0


class Wider(CartState):
    coupon: str = "none"


class Widened(DurableActor[Wider]):
    async def coupon(self) -> str:
        return f"{self.state.items}, {self.state.coupon}"


@pytest.mark.parametrize(
    ("release", "said"),
    [
        (Renamed, "has items, which the model would drop"),
        (Retyped, "items.0: Input should"),
        (BadlyMigrated, "KeyError"),
    ],
)
async def test_a_state_that_cannot_be_read_is_kept_until_the_code_is_mended(start, release, said):
    async with start() as rt:
        await rt.actor(ALICE, Cart).call(Cart.add, "tea")
    async with start(actors={"cart": release}) as rt:
        with pytest.raises(BeamtreeError, match=said):
            await rt.actor(ALICE, release).call(release.add, "never sent")
        await rt.actor(ALICE, release).cast(release.add, "tea")
        await asyncio.sleep(45)
        [row] = (await rt.tree.operations.perform(ops.Dump(stuck=True, role="cart")))["actors"]
        assert said in row["waiting_on"]
    async with start(actors={"cart": Migrated}) as rt:
        assert await rt.actor(ALICE, Migrated).call(Renamed.add, "jam") == 3
    async with start() as rt:
        with pytest.raises(BeamtreeError, match="its state has version 2, and Cart reads up to 1"):
            await rt.actor(ALICE, Cart).call(Cart.items)


async def test_a_new_field_needs_no_migration_and_a_message_to_a_removed_handler_is_a_dead_letter(start):
    async with start() as rt:
        await rt.actor(ALICE, Cart).call(Cart.add, "tea")
        await rt.actor(ALICE, Cart).call(Cart.add_later, 10, "jam")
    async with start(actors={"cart": Widened}) as rt:
        await asyncio.sleep(20)
        assert await rt.actor(ALICE, Widened).call(Widened.coupon) == "['tea'], none"
        [letter] = (await rt.tree.operations.perform(ops.DeadLetters()))["dead_letters"]
        assert "Widened has no handler 'add'" in letter["reason"]


class Login(BaseModel):
    token: SecretStr | None = None


class Vault(DurableActor[Login]):
    async def keep(self, token: str) -> None:
        self.state.token = SecretStr(token)


async def test_a_secret_is_refused_rather_than_stored_as_stars(start):
    async with start(actors={"cart": Vault}) as rt:
        with pytest.raises(BeamtreeError, match="it holds a secret"):
            await rt.actor(ALICE, Vault).call(Vault.keep, "token")


class Repriced(Cart):
    async def buy(self, item: str) -> int:
        self.state.items.append(item)
        return await self.ctx.step(charge, f"{item} in euros")


async def test_a_handler_that_has_diverged_repeats_no_effect_and_goes_on_once_mended(start):
    shop.failures_left["tea"] = 3
    async with start() as rt:
        await rt.actor(ALICE, Cart).cast(Cart.buy, "tea", id="a")
        await asyncio.sleep(0.11)
    async with start(actors={"cart": Repriced}) as rt:
        await asyncio.sleep(100)
        assert [each.kind for each in (await rt.tree.sessions.result(f"_actor:{ALICE}")).waiting_for] == ["diverged"]
    async with start() as rt:
        await asyncio.sleep(100)
        assert (await rt.tree.sessions.result(f"_actor:{ALICE}")).waiting_for == ()
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["tea", "receipt for tea"]
    assert shop.effects == {"tea": 1}


async def test_an_actor_that_the_config_has_lost_waits_for_it(start):
    async with start() as rt:
        await rt.actor(ALICE, Cart).call(Cart.add_later, 10, "jam")
    async with start(actors={}) as rt:
        await asyncio.sleep(100)
        [row] = (await rt.tree.operations.perform(ops.Dump(role="cart")))["actors"]
        assert "the config has no durable actor 'cart'" in row["waiting_on"]
        await rt.reload(Config(actors={"cart": Cart}))
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["jam"]


async def test_a_damaged_record_sets_the_actor_aside_and_is_left_as_it_is(start, tmp_path):
    def replace(old, new):
        with closing(sqlite3.connect(tmp_path / "journal.sqlite3")) as db, db:
            db.execute("UPDATE entries SET data = replace(data, ?, ?)", (old, new))

    async with start() as rt:
        await rt.actor(ALICE, Cart).call(Cart.add, "tea")
    replace("version", "damaged")
    async with start() as rt:
        with pytest.raises(BeamtreeError, match="cannot be read"):
            await rt.actor(ALICE, Cart).call(Cart.items)
        await asyncio.sleep(100)
        [row] = (await rt.tree.operations.perform(ops.Dump(stuck=True)))["actors"]
        assert (row["key"], row["status"]) == (str(ALICE), "failed")
        for command in (ops.Kill(str(ALICE)), ops.Cancel(f"_actor:{ALICE}")):
            with pytest.raises(BeamtreeError, match="cannot be read"):
                await rt.tree.operations.perform(command)
    replace("damaged", "version")
    async with start() as rt:
        assert await rt.actor(ALICE, Cart).call(Cart.items) == ["tea"]


async def test_a_config_file_names_a_durable_actor(start, tmp_path):
    (tmp_path / "beamtree.toml").write_text('[actors.cart]\nstart = "tests.durable_actors.shop:Cart"')
    async with start(config=tmp_path / "beamtree.toml", actors={}) as rt:
        assert await rt.actor(ALICE, Cart).call(Cart.add, "tea") == 1
        assert Key("app", "cart") not in rt.registry


class Required(BaseModel):
    owner: str


async def hiding(self): ...
async def unstorable(self, lock: asyncio.Lock): ...


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"actors": {"cart": type("Bare", (DurableActor,), {})}}, "names no model for its state"),
        ({"actors": {"cart": type("X", (Cart,), {"__orig_bases__": (DurableActor[Required],)})}}, "owner: Field req"),
        ({"actors": {"cart": type("X", (Cart,), {"__init__": lambda self: None})}}, "has an __init__"),
        ({"actors": {"cart": type("X", (Cart,), {"end": hiding})}}, "X.end hides a part"),
        ({"actors": {"cart": type("X", (Cart,), {"take": unstorable})}}, "annotations of unstorable cannot be used"),
        ({"actors": {"cart": type("X", (Cart,), {"mailbox": 0})}}, "X.mailbox must be 1 to"),
        ({"actors": {"cart": type("X", (Cart,), {"keep_ids": "soon"})}}, "X.keep_ids must be seconds"),
        ({"actors": {"cart": {"start": Cart, "restart": "temporary"}}}, "remove `restart`"),
        ({"actors": {"cart": Cart}, "roles": {"cart": Role()}}, "a role is named 'cart' too"),
    ],
)
def test_a_class_that_could_only_fail_is_refused_with_the_config(options, said):
    with pytest.raises(ConfigError, match=said):
        Runtime(**options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "key_of", [lambda n: Key(f"s{n}", "tally"), lambda n: Key("s", "tally", n)], ids=["apart", "together"]
)
async def test_idle_actors_leave_no_objects_behind(start, key_of):
    async with start(limits=Limits(session_idle=1)) as rt:
        counts, services = [], rt.tree.services
        for first in (0, 300, 600):
            await asyncio.gather(*(rt.actor(key_of(first + n), Tally).call(Tally.bump) for n in range(300)))
            await asyncio.sleep(100)
            gc.collect()
            assert not [each for each in gc.get_objects() if isinstance(each, Run) and each.environment is services]
            # A sqlite3 connection drops its weak references to dead cursors only once in 200 statements.
            counts.append(sum(type(each) is not weakref.ref or each() is not None for each in gc.get_objects()))
        assert counts[2] - counts[1] < 30


async def test_callers_hear_of_a_stop_in_the_order_of_their_calls(start):
    heard = []

    async def call(cart, n):
        with pytest.raises(BeamtreeError, match="the runtime stopped before"):
            await cart.call(Cart.nap, 1000, timeout=None)
        heard.append(n)

    async with start() as rt:
        callers = asyncio.gather(*(call(rt.actor(Key(f"s{n}", "cart"), Cart), n) for n in range(30)))
        await asyncio.sleep(1)
    await callers
    assert heard == list(range(30))
