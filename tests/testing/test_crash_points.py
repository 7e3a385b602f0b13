import asyncio
import time
from functools import partial
from itertools import groupby

import pytest

from runtime import Role, Runtime, tool
from runtime.errors import UsageError
from runtime.testing import CrashPoint, ScriptedModel, crash_points, tool_call


class Post:
    """A mailer that sends one email and says how that went."""

    def __init__(self, **options):
        self.sent = []
        self.runtimes = 0
        self._tool = tool(self.send, **options)

    def send(self) -> str:
        """Sends the email."""
        time.sleep(0.001)
        self.sent.append(self.runtimes)
        return "sent"

    def runtime(self, **options):
        def respond(request):
            return request.messages[-1].text if request.messages[-1].role == "tool" else tool_call("send")

        self.runtimes += 1
        return Runtime(model=ScriptedModel(respond), roles={"mailer": Role(tools=[self._tool])}, **options)


async def ask(rt):
    return await rt.ask("mailer", "Go.", id="r")


async def test_every_write_is_lost_and_stored_in_turn_and_the_last_point_has_no_crash():
    points, outcomes = [], []
    for point in crash_points():
        post = Post()
        answer = await point.run(post.runtime, ask)
        assert post.runtimes == 1 + point.crashed
        points.append((point.write, point.stored, point.crashed))
        outcomes.append(("sent" if answer == "sent" else "unknown", post.sent))
    writes = range(1, points[-1][0])
    assert points == [(n, stored, True) for n in writes for stored in (False, True)] + [(len(writes) + 1, False, False)]
    # The intent is lost; the intent is stored; the result is lost; the result is stored.
    assert [outcome for outcome, _ in groupby(outcomes)] == [
        ("sent", [2]),
        ("unknown", []),
        ("unknown", [1]),
        ("sent", [1]),
    ]


async def test_it_finds_an_effect_that_is_wrongly_called_idempotent():
    repeated = []
    for point in crash_points():
        post = Post(idempotent=True)
        assert await point.run(post.runtime, ask) == "sent"
        if post.sent == [1, 2]:
            repeated.append(point.stored)
    assert repeated == [False]


@pytest.mark.slow
async def test_the_driver_decides_again_after_a_long_downtime_and_the_state_folder_is_left_alone(tmp_path):
    async def approve(rt):
        starts.append(asyncio.get_running_loop().time())
        run = await rt.submit("Go.", role="mailer", id="r")
        await asyncio.sleep(2 * 86_400)
        if (await run.report()).status == "waiting":
            await run.approve()
        return await run.result()

    for point in crash_points():
        post, starts = Post(approval=True), []
        result = await point.run(partial(post.runtime, state_dir=tmp_path), approve, downtime=7 * 86_400)
        assert (result.status, len(post.sent) <= 1) == ("completed", True), point
        assert (starts[-1] - starts[0] >= 7 * 86_400) == point.crashed
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
async def test_a_step_that_was_on_a_thread_at_the_crash_has_ended_before_the_next_runtime_begins():
    def slow() -> None:
        """Outlasts the other."""
        log.append("began")
        time.sleep(0.03)
        log.append("ended")

    def quick() -> None:
        """Ends meanwhile."""
        time.sleep(0.005)

    def respond(request):
        return "ok" if request.messages[-1].role == "tool" else [tool_call("slow"), tool_call("quick")]

    def runtime():
        assert log[-1:] != ["began"]
        return Runtime(model=ScriptedModel(respond), roles={"mailer": Role(tools=[slow, quick])})

    for point in crash_points():
        log = []
        assert await point.run(runtime, ask) == "ok"


async def test_an_error_and_a_wait_for_ever_name_their_point():
    with pytest.raises(TimeoutError, match="wait for a person") as raised:
        await CrashPoint(1, stored=True).run(Post(approval=True).runtime, ask, timeout=86_400)
    assert raised.value.__notes__ == ["after the crash at CrashPoint(write=1, stored=True)"]


def test_a_point_that_is_not_run_ends_the_loop_with_the_remedy():
    with pytest.raises(UsageError, match=r"await `point\.run"):
        list(crash_points())
