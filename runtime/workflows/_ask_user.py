"""The tool with which a model asks its user. It uses only what any user's tool can."""

from __future__ import annotations

from runtime.tools import built_in_tool
from runtime.workflows._context import Context


@built_in_tool(serial=True)
async def ask_user(question: str, ctx: Context) -> object:
    """Ask the user a question, and wait for their answer. Use it only for what you cannot find out or decide.

    Args:
        question: The whole question, with any choices.
    """
    try:
        earlier = await ctx.receive(timeout=0)
    except TimeoutError:
        return await ctx.receive(prompt=question)
    return f"The question was not asked, since the user had just written this. Ask again if you need to.\n\n{earlier}"
