"""A support desk for two tenants. Conversations, budgets, approvals and streams all outlive `kill -9`.

pip install fastapi uvicorn
uvicorn --factory examples.support_desk:create_app --timeout-graceful-shutdown 5  # streams stay open for days
curl -X PUT -b key=acme-customers 127.0.0.1:8000/ann/messages/1 --json '{"text": "Refund order 7."}'
curl -N -b key=acme-customers 127.0.0.1:8000/ann/messages/1/events
curl -b key=acme-staff 127.0.0.1:8000/ann/messages/1/approve --json '{"call_id": "ID"}'

For several workers, `pip install 'beamtree[postgres]'`, set JOURNAL_URL=postgresql://... and add `--workers 3`.
"""

import os
from contextlib import asynccontextmanager
from typing import Annotated

from fastapi import Body, Cookie, Depends, FastAPI, Header, HTTPException
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import Base64Bytes, PositiveInt

from runtime import Attachment, BeamtreeError, Context, Limits, Role, Runtime, ToolContext, UsageError, tool
from runtime.config import Config

BUDGETS = {"acme": Limits(steps_per_day=1000), "globex": Limits(steps_per_day=3)}
KEYS = {f"{tenant}-{who}": (tenant, who) for tenant in BUDGETS for who in ("customers", "staff")}  # use your sign-in
STATUSES = {"unknown_run": 404, "result_evicted": 410, "busy": 429}


@tool(approval=True)
async def refund(ctx: ToolContext, order: int, amount: PositiveInt) -> str:
    """Pay back some or all of an order."""
    ctx.deps(f"{ctx.data['tenant']} refunds {amount} to {ctx.data['customer']} for order {order}")
    return f"Refunded {amount}."


async def ask_customer(question: str, ctx: Context) -> str:
    """Ask the customer, and wait up to two days for their answer."""
    try:
        return await ctx.receive(prompt=question, timeout="2d")
    except TimeoutError:
        return "The customer did not answer."


def prompt(ctx: ToolContext) -> str:
    return f"You are the support desk of {ctx.data['tenant']}, and you are talking to {ctx.data['customer']}."


def session_of(customer: str, key: Annotated[str, Cookie()] = "") -> str:
    """Sessions and run ids start with the tenant, so no request can name another's."""
    if key not in KEYS:
        raise HTTPException(401)
    return f"{KEYS[key][0]}/{customer}"


def staff_only(key: Annotated[str, Cookie()] = "") -> None:
    if KEYS.get(key, (None, None))[1] != "staff":
        raise HTTPException(403)


Session, Text = Annotated[str, Depends(session_of)], Annotated[str, Body(embed=True)]


def create_app(state_dir="state", model=None, pay=print) -> FastAPI:
    """`pay` stands for your payment service. Without a `model`, it uses the local one, which reads no screenshots."""
    roles = {"support": Role(prompt=prompt, tools=[refund, ask_customer])}
    config = Config(journal={"url": os.environ.get("JOURNAL_URL")})
    rt = Runtime(config, state_dir=state_dir, model=model, roles=roles, deps=pay)

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with rt:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.put("/{customer}/messages/{id}", status_code=202)
    async def write(session: Session, id: str, text: Text, screenshot: Annotated[Base64Bytes | None, Body()] = None):
        """The browser chooses the id, so sending a message again is safe."""
        tenant, customer = session.split("/")
        await rt.submit(
            text,
            role="support",
            session=session,
            id=f"{session}/{id}",
            on_busy="queue",
            data={"tenant": tenant, "customer": customer},
            account=tenant,
            limits=BUDGETS[tenant],
            attachments=[Attachment(screenshot, "image/png")] if screenshot else [],
        )

    @app.get("/{customer}/messages/{id}/events")
    async def stream(session: Session, id: str, last_event_id: Annotated[int, Header(ge=0)] = 0):
        events = (await rt.attach(f"{session}/{id}")).events(after=last_event_id)
        return StreamingResponse((event.to_sse() async for event in events), media_type="text/event-stream")

    @app.post("/{customer}/messages/{id}/answer")
    async def answer(session: Session, id: str, question_id: Text, text: Text):
        await rt.send(f"{session}/{id}", text, id=question_id)  # once, however often the browser sends it

    @app.post("/{customer}/messages/{id}/approve", dependencies=[Depends(staff_only)])
    async def approve(session: Session, id: str, call_id: Text, arguments: Annotated[dict | None, Body()] = None):
        await (await rt.attach(f"{session}/{id}")).approve(call_id, arguments=arguments)

    @app.get("/{customer}/messages")
    async def transcript(session: Session):
        return [{"role": each.role, "text": each.text} for each in (await rt.transcript(session)).messages]

    @app.delete("/{customer}", dependencies=[Depends(staff_only)])
    async def erase(session: Session):
        await rt.forget(session)

    @app.exception_handler(BeamtreeError)
    async def refuse(request, error: BeamtreeError):
        status = STATUSES.get(error.kind, 400 if isinstance(error, UsageError) else 503)
        return JSONResponse({"kind": error.kind, "message": error.message}, status)

    return app
