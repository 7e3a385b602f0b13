"""Agents that others wrote: a loopback endpoint through which their model calls go the way of our own.

    async def body(task, ctx):
        reply = await ctx.openai_client().responses.create(model="any", input=task)

`_server` speaks HTTP, `_program` follows one run of the user's code, `_chain` makes each call, and `_protocols` reads
and writes what is sent. `_conversations` journals the calls, and resumes them by the rules in `_splicing`. Only a
runtime that has such an agent imports this.
"""

from runtime.foreign._access import open_access
from runtime.foreign._recorded import recorded_request

__all__ = ["open_access", "recorded_request"]
