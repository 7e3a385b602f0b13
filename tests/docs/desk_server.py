"""Serves the support desk on a listening socket: `python -m tests.docs.desk_server FOLDER FD HOURS [WORD...]`.

Its clock is HOURS ahead. The model stops in mid-sentence when the last thing that it was told starts with a WORD.
"""

import os
import sys
import time
from pathlib import Path

import uvicorn

from examples.support_desk import create_app
from runtime.testing import ScriptedModel, hang, tool_call


def desk(folder, stalls=()):
    def respond(request):
        last = request.messages[-1]
        if last.text.startswith(stalls):
            return hang(after="One moment")
        if last.role == "tool":
            return f"Noted: {last.text}"
        if last.text.startswith("Refund"):
            return tool_call("refund", order=7, amount=500)
        if last.text.startswith("Exchange"):
            return tool_call("ask_customer", question="Which size?")
        shown = [each.data[-20:].hex() for each in last.attachments]
        return " / ".join([request.system, *(each.text for each in request.messages if each.role == "user"), *shown])

    def pay(line):
        with Path(folder, "payments").open("a") as file:
            print(line, file=file)

    return create_app(Path(folder, "state"), ScriptedModel(respond), pay)


def worker():
    """A factory for `uvicorn --workers`, in the current folder. Each response says which process gave it."""
    app = desk(".")

    @app.middleware("http")
    async def sign(request, call_next):
        response = await call_next(request)
        response.headers["x-pid"] = str(os.getpid())
        return response

    return app


def main(folder, descriptor, hours, *stalls):
    wall = time.time
    time.time = lambda: wall() + float(hours) * 3600
    uvicorn.run(desk(folder, stalls), fd=int(descriptor), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
