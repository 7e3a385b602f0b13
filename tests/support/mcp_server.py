"""An MCP server that misbehaves on request: `python mcp_server.py` for stdio, or `... --http FD` on a socket."""

# ruff: noqa: E402
import gc

gc.disable()  # collections would only slow the imports

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("test", log_level="WARNING")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, ctx: Context) -> str:
    return ctx.request_context.request.headers.get(name, "unset")


@server.tool()
def refuse(why: str) -> str:
    raise ToolError(why)


@server.tool(structured_output=False)
def picture():
    return ["A dot.", Image(data=b"not really", format="png")]


@server.tool()
async def hang() -> str:
    await asyncio.Event().wait()


@server.tool()
def note(effects: str) -> str:
    with Path(effects).open("a") as file:
        file.write("effect\n")
    return "noted"


@server.tool()
def die(effects: str) -> str:
    with Path(effects).open("a") as file:
        file.write("effect\n")
    os._exit(3)


@server.tool()
def hold(folder: str, name: str) -> str:
    with Path(folder, "effects").open("a") as effects:
        print(name, file=effects)
    while not Path(folder, "go").exists():
        time.sleep(0.01)
    return "held"


@server.tool()
def say(words: str, then_die: bool = False) -> str:
    print(words, file=sys.stderr, flush=True)
    return os._exit(3) if then_die else "said"


@server.tool()
async def dig_in(marker: str) -> str:
    """Start a child, write both process ids, and stop listening to stdin and SIGTERM."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "60"], start_new_session=True)
    Path(marker).write_text(f"{os.getpid()} {child.pid}\n")
    time.sleep(60)


server.add_tool(lambda: "dotted", name="files.read")
server.add_tool(lambda: "plain", name="files_read")
server.add_tool(lambda: "long", name="x" * 80)

if __name__ == "__main__":
    if sys.argv[1:2] == ["--http"]:
        import uvicorn

        config = uvicorn.Config(server.streamable_http_app(), log_level="error")
        uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[2]))])
    else:
        server.run()
