"""A step that asks a role or a team. Its agents are children of the asker, in the same run."""

from __future__ import annotations

from runtime import calls
from runtime._attachment import Attachment, references
from runtime._recorded import Raised
from runtime._result import as_result
from runtime._values import Failure, storable
from runtime.agents import AgentContext, AgentProcess, Assignment, OutputFormat, Warned, find_role
from runtime.coordination import CoordinatorContext, Team, coordinate
from runtime.durable import Operation, Replay
from runtime.errors import BeamtreeError, UsageError
from runtime.model import Usage


async def perform_ask(
    replay: Replay,
    whom: str | Team,
    task: str,
    output: OutputFormat | None,
    attachments: tuple[Attachment, ...] | None,
    step: Operation,
) -> str | Raised:
    """Start the children or find them again, and return their `Result` as JSON."""
    asker: AgentContext = replay.context  # type: ignore[assignment]
    if not replay.record_of(step):
        calls.check_not_suppressed(asker)
        if error := _refusal(asker, whom):
            return Raised.of(error)
        if blobs := calls.keep_attachments(asker.run.id, attachments or ()):  # that the code has made itself
            asker.check_alive()
            asker.run.commit(*blobs)
    replay.begin(step)  # the children's own first entries are committed after it
    context = CoordinatorContext(asker.run, asker.process, asker.actor).below(asker.process, _prefix(replay, step))
    if attachments is not None:
        context.attachments = references(attachments)
    with asker.waiting("delegating", step.call), asker.nesting(context):
        if isinstance(whom, Team):
            outcome, agents = await coordinate(context, whom, task, output), context.agents
        else:
            id = f"{context.prefix}{whom}"
            outcome = await context.ask_alone(Assignment(id=id, role=whom, task=task, output=output))
            agents = [asker.run.processes[id]]
            for each in agents:  # it grows as we go
                agents += each.children
    if warnings := [each for each in outcome.warnings if each not in asker.history.warnings]:
        await asker.commit(*(Warned(text=each) for each in warnings))
    usage = sum((each.history.usage for each in agents), Usage())
    return storable(as_result(outcome, asker.run.id, asker.run.session, usage))[1]


def cancel_children(replay: Replay, whom: str | Team, step: Operation) -> None:
    asker: AgentProcess = replay.context.process  # type: ignore[assignment]
    prefix = _prefix(replay, step)
    only = asker.run.processes.get(f"{prefix}{whom}")  # saves a search, which thousands of asks would each repeat
    for child in [only] if only else [each for each in asker.children if each.id.startswith(prefix)]:
        child.stop("cancelled", Failure(kind="cancelled", message=f"{asker.name} no longer needed its answer"))


def _prefix(replay: Replay, step: Operation) -> str:
    """By the position of its intent, so that an ask that is made afresh gets new children.

    And by its scope, since a durable actor's positions start again, and the ids of a child's steps derive from this.
    """
    record = replay.record_of(step)
    assert record is not None
    return f"{replay.context.process.id}/{replay.scope and f'{replay.scope}.'}{record.began}."


def _refusal(asker: AgentContext, whom: str | Team) -> BeamtreeError | None:
    run, limits = asker.run, asker.limits
    try:
        whom.check(run.roles, run.settings.search_path) if isinstance(whom, Team) else find_role(run.roles, whom)
    except UsageError as error:
        return error
    if asker.process.assignment.depth >= limits.depth:
        return BeamtreeError("depth_limit", f"{asker.process.name} is at depth {limits.depth}; raise limits.depth")
    if run.delegated + (len(whom.roles) if isinstance(whom, Team) else 1) > limits.agents_per_run:
        why = f"the run may start {limits.agents_per_run} subagents; raise limits.agents_per_run"
        return BeamtreeError("agent_limit", why)
    return None
