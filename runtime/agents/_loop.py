"""The agent loop. Each turn of it reads the history and does the one thing that is missing, so resuming is no
different from carrying on."""

from __future__ import annotations

import json
from collections.abc import Iterator

from runtime.agents import _delegation as delegation
from runtime.agents import _steps as steps
from runtime.agents._aside import POINTER, read_output
from runtime.agents._assignment import unfenced
from runtime.agents._body import run_body
from runtime.agents._compaction import compact, nearly_full
from runtime.agents._conversation import briefing, call_ids, summary_briefing, with_unique_ids
from runtime.agents._equipment import tools_of, wait_for_tools
from runtime.agents._incarnation import Incarnation
from runtime.agents._memory import recall, remember
from runtime.agents._model_call import CutByBudget, call_model
from runtime.agents._todos import TODO_TOOLS
from runtime.agents._tool_calls import answer_open_calls
from runtime.errors import BeamtreeError, UsageError
from runtime.journal import Write
from runtime.model import Message, Reply, Request
from runtime.providers import MEND_JSON
from runtime.tools import Tool

_CUT_OFF = "Your reply was cut off at the output limit, so it was not used. Answer again, much more briefly."


class Loop:
    def __init__(self, agent: Incarnation) -> None:
        self._agent = agent
        self._task = task = agent.task
        self._history = agent.history
        self._role = task.role
        self._delegates = delegation.delegates(task)
        self._conversation = agent.crew.store.conversation.messages(task.key.role, task.history.started.after_turn)
        self._notes = ""

    async def answer(self) -> tuple[str, str | None]:
        """The whole answer, and any warning about it. Raises BeamtreeError if there can be none."""
        agent, history = self._agent, self._history
        if self._role.memory:
            self._notes = await recall(agent)
        while True:
            if history.open_calls():
                await answer_open_calls(agent, await self._tools(offered=False))
            elif history.inbox:
                await agent.commit(steps.Heard())
            elif history.answer:
                if (correction := self._fault_in(history.answer)) is None:
                    text = history.answer.message.text
                    return unfenced(text) if self._task.assignment.output else text, None
                await agent.commit(steps.Corrected(text=correction))
            elif stop := self._going_nowhere():
                if results := self._delegates and delegation.results_so_far(self._task):
                    warning = f"{self._task.name} kept delegating and gave no answer of its own ({stop.message})"
                    return f"Note: {warning}. Its subagents' results:\n\n{results}", warning
                raise stop
            elif self._role.body:
                await self._run_body()
            else:
                await self._ask_model()

    def _fault_in(self, answer: Reply) -> str | None:
        """What to tell the model, if its answer will not do. Raises once it has had its chances."""
        corrections, output = self._history.corrections, self._task.assignment.output
        if answer.stop == "refused":
            raise BeamtreeError("refused", f"{answer.model} refused to answer: {answer.message.text[:200]!r}")
        if answer.stop == "length":
            if corrections >= self._agent.limits.repairs or any(
                m.text == _CUT_OFF for m in self._history.messages[-2:]
            ):
                raise BeamtreeError("truncated", "the answer was cut off at the output cap; raise max_output_tokens")
            return _CUT_OFF
        declines = self._delegates and output is None and delegation.only_declines(answer.message.text)
        if (declines or not answer.message.text.strip()) and not (self._history.gave_orders or self._role.body):
            if corrections >= self._agent.limits.repairs:
                raise BeamtreeError("empty_answer", f"{answer.model} keeps replying with nothing; try another model")
            return f"Your reply {'held no answer' if declines else 'was empty'}. Give your answer now."
        if output is None or (fault := output.fault_in(unfenced(answer.message.text))) is None:
            return None
        if corrections >= self._agent.limits.repairs or self._role.body:
            raise BeamtreeError("invalid_output", f"the answer does not fit its schema: {fault}")
        return f"That answer is not valid: {fault}\n{MEND_JSON}"

    def _going_nowhere(self) -> BeamtreeError | None:
        history, limits = self._history, self._agent.limits
        if history.replies >= limits.steps_per_agent:
            return BeamtreeError("step_limit", f"no answer after {history.replies} steps; raise limits.steps_per_agent")
        if history.stalls >= limits.steps_without_progress:
            why = f"{history.stalls} steps in a row only repeated earlier tool calls, with the same results"
            return BeamtreeError("no_progress", f"{why}; mend the tool or the prompt")
        if self._delegates and len(refusals := delegation.refusals_in_a_row(history)) > limits.repairs:
            return BeamtreeError("bad_delegation", f"{len(refusals)} delegations in a row failed: {refusals[0].text}")
        return None

    async def _ask_model(self) -> None:
        agent = self._agent
        request = await self._request()
        if nearly_full(agent, request) and await compact(agent, self._earlier()):
            return
        try:
            async with agent.step():
                await self._commit(await call_model(agent, request))
        except CutByBudget as cut:
            await self._commit(cut.reply)
            raise
        except BeamtreeError as error:
            if error.kind != "context_overflow" or not await compact(agent, self._earlier()):
                raise

    async def _run_body(self) -> None:
        async with self._agent.step():
            await self._commit(await run_body(self._agent))

    async def _commit(self, reply: Reply) -> None:
        """Store a fresh reply together with what its tokens did, so that no replay applies them again."""
        self._agent.check_alive()
        if self._delegates and not self._role.body:
            reply = delegation.as_tool_call(reply)
        message = reply.message
        writes: list[Write] = []
        if message.tool_calls:
            # Unique in the whole run too, since an operator approves a call by its run and id.
            message = with_unique_ids(message, self._agent.crew.call_ids, call_ids(self._conversation))
            self._agent.crew.call_ids.update(call.id for call in message.tool_calls)
        if reply.stop in ("end", "tool_calls") and "[[" in message.text:
            text, writes = self._obey_tokens(message.text)
            message = message.model_copy(update={"text": text})
        had_tokens = message.text != reply.message.text
        if message is not reply.message:
            reply = reply.model_copy(update={"message": message})
        await self._agent.commit(steps.Replied(reply=reply, had_tokens=had_tokens), *writes)

    def _obey_tokens(self, text: str) -> tuple[str, list[Write]]:
        task, crew = self._task, self._agent.crew
        levels = {name: role.level for name, role in crew.roles.items()}
        text, changes = crew.store.suppressions.apply(
            text, inputs=self._inputs(), agent=task.name, level=self._role.level, origin=task.origin, levels=levels
        )
        return text, [crew.store.announce(changes, crew.run)] if changes else []

    def _inputs(self) -> Iterator[str]:
        yield from (self._notes, self._agent.crew.catalog.instructions, self._history.summary or "")
        yield from self._history.inputs
        yield from (message.text for message in self._conversation)

    def _earlier(self) -> list[Message]:
        """All that comes before the task."""
        if self._history.summary is not None:
            return summary_briefing(self._history.summary)
        return [*self._conversation, *briefing(self._task.assignment.context)]

    async def _request(self) -> Request:
        assignment = self._task.assignment
        return Request(
            system="\n\n".join(filter(None, self._prompt())),
            messages=(*self._earlier(), Message(role="user", text=assignment.task), *self._history.messages),
            tools=tuple(tool.schema for tool in (await self._tools(offered=True)).values()),
            max_output_tokens=self._role.max_output_tokens,
            temperature=self._role.temperature,
            output_schema=assignment.output.schema if assignment.output else None,
        )

    def _prompt(self) -> Iterator[str]:
        task, assignment, crew = self._task, self._task.assignment, self._agent.crew
        yield from (self._role.prompt, assignment.prompt, "" if assignment.delegated else crew.catalog.instructions)
        if self._delegates:
            closed = delegation.why_closed(task)
            yield f"You cannot delegate: {closed}. Answer with what you have." if closed else delegation.PROMPT
        if assignment.teammates:
            yield crew.store.suppressions.prompt(task.name, self._role.level, assignment.teammates)
        yield self._notes
        if assignment.output:  # some servers ignore the request's schema
            yield f"Answer with only JSON that fits this schema: {json.dumps(assignment.output.schema)}"

    async def _tools(self, *, offered: bool) -> dict[str, Tool]:
        """The tools that are `offered` are those worth calling now. The others still answer, if only with a refusal."""
        built_in: dict[str, Tool] = {}
        if self._delegates and not (offered and delegation.why_closed(self._task)):
            built_in |= delegation.delegation_tools(self._task)
            if not self._task.assignment.delegated:
                built_in |= TODO_TOOLS
        if self._role.memory:
            built_in[remember.name] = remember
        if any(POINTER in text for text in self._inputs()):
            built_in[read_output.name] = read_output
        try:
            tools = await tools_of(self._task)
        except BeamtreeError as error:
            tools = await wait_for_tools(self._agent, error)
        if clash := tools.keys() & built_in:
            raise UsageError("bad_tool", f"{min(clash)!r} is a built-in tool of {self._task.key.role}; rename yours")
        return tools | built_in
