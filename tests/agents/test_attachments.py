"""Images and PDFs reach the model, are stored once and apart, and never go missing in silence."""

import asyncio
import gc
import json
import sqlite3
import struct
import zlib
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
from pydantic import BaseModel

from registry import Key
from runtime import (
    Attachment,
    Context,
    DurableActor,
    Limits,
    Middleware,
    ProviderSettings,
    Role,
    RunFailed,
    Runtime,
    Team,
    ToolContext,
    ToolResult,
    UsageError,
    ask_user,
    tool,
)
from runtime.control.operations import Send
from runtime.model import Message, Request
from runtime.providers import estimate_tokens
from runtime.testing import ScriptedModel, crash_points, fault, tool_call
from tests.support.deployments import deployed
from tests.support.media import image, names_in, pdf, png, sizes, take_picture, uploads

SHOT, BILL = image(), pdf()
DESK = {"desk": Role()}


def seen(request):
    return " ".join(names_in(request)) or "nothing"


def text_of(request):
    return "\n".join(each.text for each in request.messages)


def sql(state_dir, query):
    with closing(sqlite3.connect(next(state_dir.glob("journal*[!lm]")))) as db:
        return db.execute(query).fetchall()


def stored(state_dir):
    rows = sql(state_dir, "SELECT data FROM blobs")
    return sorted(data.partition(b"bytes of ")[2][:4].decode() for [data] in rows if b"bytes of " in data)


def camera(steps, **size):
    """A role that takes so many pictures, one a step, and a model for it."""
    taken = []

    async def snap():
        taken.append(image(f"p{len(taken)}", **size))
        return taken[-1]

    def respond(request):
        return "Pictures were taken." if len(taken) == steps or "Summarise" in request.system else tool_call("snap")

    return {"desk": Role(tools=[snap])}, respond


# What is one


class Ticket(BaseModel):
    shot: Attachment


@pytest.mark.parametrize(
    ("make", "kind", "words"),
    [
        (lambda: Attachment(b"RIFF", "audio/wav"), "unsupported_attachment", "'audio/wav' cannot.*image/png"),
        (lambda: Attachment(b"hello", "image/png"), "bad_attachment", "is not image/png"),
        (lambda: Attachment(b"", "application/pdf"), "bad_attachment", "is not application/pdf"),
        (lambda: Attachment(png(), "image/jpeg"), "bad_attachment", "it is image/png"),
        (lambda: Attachment("shot.png", "image/png"), "bad_attachment", "from_file"),
        (lambda: Attachment.from_file("no/such.png"), "bad_attachment", "No such file"),
        (lambda: Attachment.from_file(__file__), "unsupported_attachment", "test_attachments.py"),
    ],
)
def test_what_is_no_image_or_pdf_is_refused(make, kind, words):
    with pytest.raises(UsageError, match=words) as refusal:
        make()
    assert refusal.value.kind == kind


@pytest.mark.parametrize(
    ("data", "media_type", "tokens"),
    [
        (png("", 1500, 500), "image/png", 1000),
        (png("", 1, 1), "IMAGE/PNG; x=y", 300),
        (b"\x89PNG\r\n\x1a\n", "image/png", 5000),
        (b"GIF89a" + struct.pack("<HH", 1500, 500), "image/gif", 1000),
        (b"\xff\xd8\xff\xe0\0\4..\xff\xc0\0\x11\x08" + struct.pack(">HH", 500, 1500), "image/jpg", 1000),
        (b"RIFF....WEBPVP8 " + bytes(10) + struct.pack("<HH", 1500, 500), "image/webp", 1000),
        (b"RIFF....WEBPVP8L" + bytes(5) + struct.pack("<I", 1499 | 499 << 14), "image/webp", 1000),
        (b"RIFF....WEBPVP8X" + bytes(8) + struct.pack("<HxHx", 1499, 499), "image/webp", 1000),
        (pdf(pages=3).data, "application/pdf", 9000),
        (b"%PDF-1.5 <</Type/ObjStm>>stream\n" + zlib.compress(b"<</Type/Page>>" * 40), "application/pdf", 120_000),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_tokens_are_estimated_from_pixels_and_pages(data, media_type, tokens):
    message = Message(role="user", attachments=(attachment := Attachment(data, media_type),))
    assert attachment.tokens == tokens < estimate_tokens(Request(messages=(message,)))


@pytest.mark.parametrize(
    ("task", "attachments", "words"),
    [
        (png(), (), "not bytes; give an image or a PDF as attachments="),
        (b"plain", (), "not bytes"),
        (SHOT, (), "not Attachment; give"),
        (Ticket(shot=SHOT), (), "cannot hold an Attachment"),
        ("Look", [png()], "should be an Attachment"),
        ("Look", [SHOT.with_data(None)], "only a reference"),
        ("Look", [SHOT] * 3, "limits.attachment_count"),
        ("Look", [image("x" * 1000)], "limits.attachment_bytes"),
    ],
    ids=range(8),
)
async def test_a_bad_task_is_refused_at_the_door(task, attachments, words):
    limits = Limits(attachment_count=2, attachment_bytes=1000)
    async with Runtime(model=ScriptedModel([]), roles=DESK, limits=limits) as rt:
        with pytest.raises(UsageError, match=words):
            await rt.submit(task, role="desk", attachments=attachments)
        assert not await rt.runs()


# Who sees one


async def test_a_task_and_later_turns_show_the_bytes(deployment):
    async with deployed(model=ScriptedModel(seen), roles={**DESK, "other": Role()}) as rt:
        assert await rt.ask("desk", "", attachments=[SHOT, BILL], session="s") == "shot.png bill.pdf"
        assert await rt.ask("other", "And now?", session="s") == "shot.png bill.pdf"
        assert await rt.ask("desk", "And here?", session="t") == "nothing"


async def test_members_steps_and_subagents_see_them_unless_their_role_takes_none():
    def respond(request):
        if "needs" in request.system + text_of(request) and request.output_schema:
            return {"steps": [{"id": n, "role": "desk", "task": f"Part {n}", "needs": []} for n in "ab"]}
        if request.system.startswith("Lead") and len(request.messages) == 1:
            return tool_call("parallel_tasks", tasks=[{"role": r, "task": "Look"} for r in ("desk", "blind")])
        return seen(request)

    roles = {"desk": Role(prompt="Desk"), "blind": Role(prompt="Blind", attachments=False)}
    roles["lead"] = Role(prompt="Lead", can_delegate=True)
    for way in ({"role": "lead"}, {"team": Team(roles=["desk", "blind"])}, {"plan": True}):
        async with Runtime(model=(model := ScriptedModel(respond)), roles=roles) as rt:
            assert (await rt.run("Look", attachments=[SHOT], **way)).status == "completed"
        desk, blind = ([x for x in model.requests if x.system.startswith(name)] for name in ("Desk", "Blind"))
        assert {seen(each) for each in desk} == {"shot.png"}
        assert blind or "plan" in way
        assert all(seen(each) == "nothing" and "[Not shown: shot.png" in text_of(each) for each in blind)


@tool(approval=True)
async def refund() -> str:
    return "Refunded."


async def test_messages_carry_them_and_a_waiting_run_holds_no_bytes(tmp_path):
    def respond(request):
        return tool_call("refund") if len(request.messages) == 1 else seen(request)

    options = {"roles": {"desk": Role(tools=[refund])}, "state_dir": tmp_path}
    async with Runtime(model=(model := ScriptedModel(respond)), **options) as rt:
        with rt.events(["approval_requested"]) as events:
            run = await rt.submit("Look", role="desk", attachments=[image("held0")])
            await anext(events)
        await run.steer("", attachments=[image("held1")])
        for _ in range(2):
            await run.send("And this", attachments=[pdf("held2")], id="m")
        with pytest.raises(UsageError, match="as attachments="):
            await run.send(SHOT)
        model.requests.clear()
        gc.collect()
        held = [x for x in gc.get_objects() if type(x) is Attachment and x.name.startswith("held")]
        assert held
        assert not any(each.is_loaded for each in held)
    async with Runtime(model=ScriptedModel(respond), **options) as rt:
        await (run := await rt.attach(run.id)).approve()
        assert (await run.result()).output == "held0.png held1.png held2.pdf"
        assert [each.name for each in (await run.report()).attachments] == ["held0.png", "held1.png", "held2.pdf"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (SHOT, ""),
        (("The screen.", SHOT), "The screen."),
        (ToolResult("It froze.", is_error=True, attachments=[SHOT]), "It froze."),
        ({"screen": SHOT}, '{"screen":"shot.png (image/png'),
        (Ticket(shot=SHOT), '{"shot":{"sha256"'),
        (["x" * 30_000, SHOT], "xxx"),
    ],
    ids=range(6),
)
async def test_a_tool_may_return_one(value, text):
    async def snap():
        return value

    model = ScriptedModel([tool_call("snap"), seen])
    async with Runtime(model=model, roles={"desk": Role(tools=[snap])}) as rt:
        assert await rt.ask("desk", "Look") == "shot.png"
    assert model.requests[-1].messages[-1].text.startswith(text)
    assert model.requests[-1].messages[-1].attachments[0].data == SHOT.data


@pytest.mark.slow
async def test_an_isolated_tool_may_too():
    roles = {"desk": Role(tools=[tool(isolate="process")(take_picture)])}
    async with Runtime(model=ScriptedModel([tool_call("take_picture"), seen]), roles=roles) as rt:
        assert await rt.ask("desk", "Look") == "isolated.png bill.pdf"


async def test_an_answer_to_a_question_brings_its_own():
    model = ScriptedModel([tool_call("ask_user", question="What do you see?"), seen])
    async with Runtime(model=model, roles={"desk": Role(tools=[ask_user])}) as rt:
        with rt.events(["question_asked"]) as events:
            run = await rt.submit("Help", role="desk")
            await anext(events)
        await run.send("This.", attachments=[SHOT])
        assert (await run.result()).output == "shot.png"


async def test_a_result_beyond_the_limits_keeps_its_text():
    model, roles = ScriptedModel([tool_call("take_picture"), text_of]), {"desk": Role(tools=[take_picture])}
    async with Runtime(model=model, roles=roles, limits=Limits(attachment_count=1)) as rt:
        result = await rt.run("Look", role="desk")
    assert "Here.\n[Error: the attachments that take_picture returned are not shown" in result.output
    assert "limits.attachment_count" in result.warnings[0]


async def size_of(attachment: Attachment) -> int:
    return len(attachment.data)


async def crop() -> Attachment | str:
    return image("crop")


async def latest(ctx: ToolContext) -> str:
    return (await ctx.load(ctx.attachments[-1])).name


async def inspect(task: str, ctx: Context) -> list:
    cropped = await ctx.step(crop)
    sizes = [await ctx.step(size_of, each) for each in (*ctx.attachments, cropped)]
    await ctx.receive("more")
    asked = [await ctx.ask("desk", task, attachments=each) for each in (None, [cropped, image("made")], [])]
    return [sizes, await ctx.step(latest), *asked, await ctx.ask(Team(roles=["desk"]), task, attachments=[cropped])]


async def test_a_body_reads_them():
    async def measure(task, ctx):
        return [len((await ctx.load(each)).data) for each in ctx.attachments]

    async with Runtime(model=ScriptedModel([]), roles={"measure": Role(body=measure)}) as rt:
        assert await rt.ask("measure", "Look", attachments=[SHOT, BILL]) == f"[{SHOT.size},{BILL.size}]"


async def test_a_workflow_passes_them_to_steps_and_asks(deployment):
    async with deployed(model=ScriptedModel(seen), roles={**DESK, "inspect": Role(body=inspect)}) as rt:
        run = await rt.submit("Look", role="inspect", attachments=[SHOT])
        if deployment == "process":
            await run.send(True, topic="more", attachments=[BILL])
        else:
            await rt._tree.sessions._perform(Send(run=run.id, value=True, topic="more", attachments=uploads([BILL])))
        *found, of_team = json.loads((await run.result()).output)
    assert found == [[SHOT.size, image("crop").size], "bill.pdf", "shot.png bill.pdf", "crop.png made.png", "nothing"]
    assert "crop.png" in of_team


# Storage


@pytest.mark.slow
async def test_no_crash_parts_a_reference_from_its_bytes():
    @tool(idempotent=True)
    async def snap():
        return image("snap")

    @tool(idempotent=True)
    async def step_crop() -> Attachment:
        return image("crop")

    @tool
    async def cropped(ctx: Context):
        return await ctx.step(step_crop)

    def respond(request):
        return [tool_call("snap"), tool_call("cropped")] if len(request.messages) == 3 else seen(request)

    async def drive(rt):
        history = [("user", "Before", [BILL]), ("assistant", "Noted.")]
        first = await rt.run("Look", role="desk", attachments=[SHOT], history=history, id="1")
        return first.output, await rt.ask("desk", "And now?", session=first.session, id="2")

    for point in crash_points():
        answers = await point.run(
            lambda: Runtime(model=ScriptedModel(respond), roles={"desk": Role(tools=[snap, cropped])}), drive
        )
        assert answers == ("bill.pdf shot.png snap.png crop.png",) * 2, point


async def test_each_is_stored_once_apart_and_goes_with_its_turn(tmp_path):
    options = {"model": ScriptedModel(seen), "roles": DESK, "limits": Limits(turns_per_session=2)}
    async with Runtime(state_dir=tmp_path, **options) as rt:
        with rt.events() as events:
            for session in "st":
                await rt.ask("desk", "Look", attachments=[SHOT], session=session)
            await rt.ask("desk", "Look", attachments=[BILL, BILL], session="s")
            async for event in events:
                assert "bytes of" not in repr(event)
                if event.type == "run_finished":
                    break
        assert stored(tmp_path) == ["bill", "shot"]
        for table, column in ("entries", "data"), ("runs", "request"), ("session_values", "value"):
            assert all(
                len(text or "") < 1000 and "bytes of" not in str(text)
                for [text] in sql(tmp_path, f"SELECT {column} FROM {table}")
            )
        await rt.ask("desk", "Again", session="s")
        assert sql(tmp_path, "SELECT session, name FROM session_blobs ORDER BY session") == [
            ("s", f"attachment/{BILL.sha256}"),
            ("t", f"attachment/{SHOT.sha256}"),
        ]


async def test_a_reference_opens_nothing_of_another_session():
    async def borrow():
        return SHOT.with_data(None)

    model = ScriptedModel([seen, tool_call("borrow"), seen])
    async with Runtime(model=model, roles={"desk": Role(tools=[borrow])}) as rt:
        await rt.ask("desk", "Look", attachments=[SHOT], session="s")
        result = await rt.run("Look", role="desk", session="t")
    assert result.output == "nothing"
    assert "no longer kept" in result.warnings[0]


# Room


async def test_a_budget_counts_them():
    async with Runtime(model=(model := ScriptedModel(seen)), roles=DESK, limits=Limits(tokens_per_run=8000)) as rt:
        assert (await rt.run("Read", role="desk", attachments=[pdf(pages=3)])).error.kind == "budget_exceeded"
        assert not model.requests
        assert (await rt.run("Read", role="desk", attachments=[BILL])).usage.input_tokens > 3000


async def test_a_request_keeps_to_the_limits_and_the_tasks_own_stays_longest():
    roles, respond = camera(12)
    async with Runtime(model=(model := ScriptedModel(respond)), roles=roles, limits=Limits(attachment_count=4)) as rt:
        result = await rt.run("Watch", role="desk", attachments=[SHOT])
    assert max(len(names_in(each)) for each in model.requests) == 4
    assert all({"shot.png", f"p{n}.png"} <= set(names_in(each)) for n, each in enumerate(model.requests[1:]))
    assert "[Not shown: p0.png" in text_of(model.requests[-1])
    assert ["limits.attachment_count" in each for each in result.warnings] == [True]


@pytest.mark.parametrize("window", ["known", "context_overflow", "bad_messages"])
async def test_they_give_way_before_anything_is_summarised(window):
    roles, respond = camera(8, width=1500, height=500)

    def limited(request):
        return respond(request) if estimate_tokens(request) < 4000 else fault(window)

    models = {"m": {"context_window": 4000}} if window == "known" else {}
    providers = {"p": ProviderSettings(wire=(model := ScriptedModel(limited)), models=models)}
    async with Runtime(model="p/m", providers=providers, roles=roles) as rt:
        result = await rt.run("Watch", role="desk", session="s")
        assert result.output == "Pictures were taken."
        assert "attachments were left out of what desk/0 sends" in result.warnings[0]
        assert "p7.png" in names_in(model.requests[-1])
        await rt.ask("desk", "More?", session="s")
    assert not any("Summarise" in each.system for each in model.requests)
    assert "[Not shown: p0.png" in text_of(model.requests[-1])


async def test_a_new_tasks_own_outlast_the_summary_of_earlier_turns():
    def respond(request):
        if estimate_tokens(request) > 5000:
            return fault("context_overflow")
        return "Brief." if "Summarise" in request.system else seen(request)

    async with Runtime(model=ScriptedModel(respond), roles=DESK) as rt:
        await rt.ask("desk", "word " * 2000, attachments=[SHOT], session="s")
        assert await rt.ask("desk", "Read", attachments=[BILL], session="s") == "bill.pdf"
        assert await rt.ask("desk", "Again", attachments=[SHOT], session="s") == "bill.pdf shot.png"


async def test_one_that_cannot_fit_fails_its_task_but_only_warns_of_a_result():
    async def fetch():
        return pdf(pages=50)

    def respond(request):
        if estimate_tokens(request) > 4000:
            return fault("context_overflow")
        return tool_call("fetch") if len(request.messages) == 1 and request.tools else text_of(request)

    async with Runtime(model=ScriptedModel(respond), roles={"desk": Role(tools=[fetch])}) as rt:
        assert (await rt.run("Read", role="desk", attachments=[pdf(pages=50)])).error.kind == "context_overflow"
        result = await rt.run("Fetch", role="desk")
    assert "[Not shown: bill.pdf" in result.output
    assert "the context window is full" in result.warnings[0]


# Refusals


def text_only(how, respond):
    """Options for a runtime whose model refuses attachments, or is known to."""
    model = ScriptedModel(lambda request: fault("bad_messages") if names_in(request) else respond(request))
    models = {"m": {"attachments": how == "refuses"}}
    return {"model": "p/m", "providers": {"p": ProviderSettings(wire=model, models=models)}}


@pytest.mark.parametrize("how", ["refuses", "declared"])
async def test_a_task_is_not_answered_without_its_attachments(how):
    async with Runtime(**text_only(how, seen), roles=DESK) as rt:
        result = await rt.run("Look", role="desk", attachments=[SHOT], session="s")
        assert result.error.kind == "attachment_refused"
        assert "refuses shot.png" in result.error.message
        assert await rt.ask("desk", "Hello", session="s") == "nothing"


@pytest.mark.parametrize("how", ["refuses", "declared"])
async def test_those_of_tools_and_earlier_turns_are_left_out_with_a_warning(how):
    roles, respond = camera(1)
    options = text_only(how, respond)
    options["providers"]["eyes"] = ProviderSettings(wire=ScriptedModel(seen))
    async with Runtime(**options, roles=roles) as rt:
        await rt.ask("desk", "Look", attachments=[SHOT], session="s", model="eyes/m")
        result = await rt.run("Snap", role="desk", session="s")
    assert result.output == "Pictures were taken."
    assert "the model refuses them" in result.warnings[0]


async def test_only_the_type_that_is_refused_is_left_out():
    def respond(request):
        if "bill.pdf" in names_in(request):
            return fault("bad_messages")
        return tool_call("take_picture") if text_of(request) == "Look" else seen(request)

    async with Runtime(model=ScriptedModel(respond), roles={"desk": Role(tools=[take_picture])}) as rt:
        assert await rt.ask("desk", "Look", attachments=[SHOT]) == "shot.png isolated.png"


@pytest.mark.local_model
async def test_the_local_model_is_passed_over_or_named_without_being_started():
    providers = {"eyes": ProviderSettings(wire=ScriptedModel(seen))}
    async with Runtime(model=["local", "eyes/m"], providers=providers, roles=DESK) as rt:
        assert await rt.ask("desk", "Look", attachments=[SHOT]) == "shot.png"
        result = await rt.run("Look", role="desk", attachments=[SHOT], model="local")
    assert "the local model reads only text" in result.error.message


async def test_middleware_sees_their_bytes_and_may_replace_them():
    class Blur(Middleware):
        async def model(self, ctx, request, next):
            blurred = [
                each.model_copy(
                    update={"attachments": tuple(image("blur") if x.data == SHOT.data else x for x in each.attachments)}
                )
                for each in request.messages
            ]
            return await next(request.model_copy(update={"messages": tuple(blurred)}))

        async def tool(self, ctx, call, next):
            result = await next(call)
            return replace(result, attachments=[*result.attachments[1:], image("stamp")])

    model, roles = ScriptedModel([tool_call("take_picture"), seen]), {"desk": Role(tools=[take_picture])}
    async with Runtime(model=model, roles=roles, middleware=[Blur()]) as rt:
        assert await rt.ask("desk", "Look", attachments=[SHOT]) == "blur.png bill.pdf stamp.png"


class Passing(Middleware):
    async def model(self, ctx, request, next):
        return await next(request)


@pytest.mark.virtual_time
@pytest.mark.parametrize("middleware", [[], [Passing]])
async def test_queued_calls_hold_no_bytes_or_under_middleware_share_them(middleware):
    class Stuck(ScriptedModel):
        async def send(self, *_):
            await asyncio.sleep(60)
            raise AssertionError

    providers = {"p": ProviderSettings(wire=Stuck([]), max_concurrent=1)}
    async with Runtime(model="p/m", providers=providers, roles=DESK, middleware=middleware) as rt:
        runs = [await rt.submit("Look", role="desk", attachments=[image(f"queued{n % 2}")]) for n in range(6)]
        await asyncio.sleep(5)
        gc.collect()
        held = (x for x in gc.get_objects() if type(x) is Attachment and x.name.startswith("queued") and x.is_loaded)
        copies = len({id(each.data) for each in held})
        for run in runs:
            await run.cancel()
    assert copies == (2 if middleware else 1)


@pytest.mark.parametrize("isolate", [None, pytest.param("process", marks=pytest.mark.slow)])
async def test_a_step_gets_the_bytes_in_a_list_and_a_keyword_too(isolate):
    async def body(task: str, ctx: Context):
        shot, bill = ctx.attachments
        return await ctx.step(tool(partial(sizes, last=bill), isolate=isolate), shot, ctx.attachments)

    async with Runtime(roles={"desk": Role(body=body)}) as rt:
        output = await rt.ask("desk", "Look", attachments=[SHOT, BILL])
    assert json.loads(output) == [SHOT.size, SHOT.size, BILL.size, BILL.size]


class Kept(BaseModel):
    shot: Attachment | None = None


async def screenshot() -> Attachment:
    return SHOT


class Viewer(DurableActor[Kept]):
    async def take(self, ticket: Ticket) -> None:
        self.state.shot = ticket.shot

    async def look(self) -> str:
        self.state.shot = self.state.shot or await self.ctx.step(screenshot)
        try:
            return await self.ctx.ask("desk", "Look", attachments=[self.state.shot])
        except RunFailed as failed:
            return failed.result.error.message


async def test_a_durable_actor_loses_no_bytes_in_silence():
    async with Runtime(model=ScriptedModel(seen), roles=DESK, actors={"viewer": Viewer}) as rt:
        viewer = rt.actor(Key("s", "viewer", 0), Viewer)
        with pytest.raises(UsageError, match="holds an Attachment"):
            await viewer.call(Viewer.take, Ticket(shot=SHOT))
        assert await viewer.call(Viewer.look) == "shot.png"
        assert "no longer kept" in await viewer.call(Viewer.look)
