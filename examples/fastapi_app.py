"""The runtime inside a FastAPI app. A question outlives its request, and the server too.

pip install fastapi uvicorn
uvicorn --factory examples.fastapi_app:create_app
curl -X POST 127.0.0.1:8000/questions -H 'content-type: application/json' -d '{"text": "Why is the sky blue?"}'
curl 127.0.0.1:8000/questions/ID
beamtree dump --state-dir state

Its journal is SQLite, which is for one process: a second worker fails to start, with "state_locked". For several,
give them one PostgreSQL database. Any worker then takes any request, and they share the state folder.

pip install 'beamtree[postgres]'
JOURNAL_URL=postgresql://localhost/app uvicorn --factory examples.fastapi_app:create_app --workers 3
"""

import os
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from runtime import BeamtreeError, Result, Runtime, UsageError
from runtime.config import Config


class Question(BaseModel):
    text: str
    conversation: str | None = None


def create_app(state_dir="state", model=None) -> FastAPI:
    config = Config(journal={"url": os.environ.get("JOURNAL_URL")})
    runtime = Runtime(config, state_dir=state_dir, model=model)

    @asynccontextmanager
    async def lifespan(app: FastAPI):
        async with runtime:
            yield

    app = FastAPI(lifespan=lifespan)

    @app.post("/questions", status_code=202)
    async def ask(question: Question) -> dict[str, str]:
        run = await runtime.submit(question.text, role="researcher", session=question.conversation, on_busy="queue")
        return {"id": run.id}

    @app.get("/questions/{id}")
    async def answer(id: str) -> Result:
        return await (await runtime.attach(id)).result()

    @app.exception_handler(BeamtreeError)
    async def refuse(request: Request, error: BeamtreeError) -> JSONResponse:
        status = 404 if error.kind == "unknown_run" else 400 if isinstance(error, UsageError) else 503
        return JSONResponse({"kind": error.kind, "message": error.message}, status)

    return app
