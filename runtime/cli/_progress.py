"""A run as it goes: a line for each thing worth telling, or a tree of its agents."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from runtime.control import answers

from ._layout import Json, count, facts, failure, money, spent, status, todo_lines, tokens_in, tree
from ._terminal import one_line, styled
from ._waiting import agent_name, unread_flag

_TAIL = 60
ALWAYS_TOLD = ("approval_requested", "approval_flagged", "plan")
TOLD_IF_VERBOSE = (
    "agent_started",
    "agent_finished",
    "agent_crashed",
    "todos",
    "suppression_created",
    "suppression_released",
)


def narrate(event: answers.Event) -> list[str]:
    """Lines for one event, indented by its agent's depth."""
    data, name = event["data"], agent_name(event["key"])
    match event["type"]:
        case "agent_started":
            task = "carries on" if data.get("resumed") else one_line(data.get("task", ""), 100)
            lines = [facts("→ " + styled(name, bold=True), task)]
        case "agent_finished":
            outcome = failure(data) or one_line(data.get("output") or "", 100)
            lines = [facts("← " + styled(name, bold=True), status(data["status"]), spent(data["usage"]), outcome)]
        case "agent_crashed":
            lines = [styled(f"! {name} crashed: {data['reason']}", "red")]
        case "todos":
            lines = [f"  {line}" for line in todo_lines(data["todos"])]
        case "plan":
            lines = ["plan:", *(f"  {line}" for line in plan_lines(data["steps"]))]
        case "suppression_created":
            lines = [styled(f"{data['suppressor']} suppressed {data['target']}: {data['reason']}", "magenta")]
        case "suppression_released":
            lines = [styled(f"{data['target']} was released", "magenta")]
        case "approval_requested":
            call = f"{data['name']}({one_line(data['arguments'], 2000)})"
            answer = f"{event['run']} --call {data['call_id']}"
            lines = [styled(f"{name} asks to call {call}; run `beamtree approve {answer}`, or `deny`", "yellow")]
        case "approval_flagged":
            lines = [unread_flag(str(event["run"]), data["unread"])]
        case _:
            lines = []
    return ["  " * (event["depth"] or 0) + line for line in lines]


def plan_lines(steps: Sequence[Json]) -> Iterator[str]:
    """Each step stands under the last one that it needs."""

    def line(step: Json) -> list[str]:
        needs = step.get("needs", ())
        return [
            facts(
                styled(f"{step['id']}. {step['role']}", bold=True),
                step.get("delegates") and styled("(delegates)", "cyan"),
                one_line(step["task"], 100),
                len(needs) > 1 and styled(f"needs {', '.join(map(str, needs))}", dim=True),
            )
        ]

    return tree(steps, lambda step: step["id"], lambda step: (step.get("needs") or [None])[-1], line)


@dataclass
class _AgentRow:
    id: str
    name: str
    parent: str | None = None
    status: str = "starting"
    detail: str = ""
    writing: str = ""
    tokens: int = 0
    cost: float = 0.0
    restarts: int = 0
    todos: Sequence[Json] = field(default_factory=list)
    finished: bool = False

    def lines(self) -> list[str]:
        restarts = self.restarts and styled(count(self.restarts, "restart"), "yellow")
        head = styled(self.name, bold=True), status(self.status), count(self.tokens, "token"), money(self.cost)
        doing = styled(self.writing, dim=True) if self.status == "streaming" and self.writing else self.detail
        return [facts(*head, restarts, doing), *todo_lines(self.todos)]


class RunTree:
    """A run's agents, as a tree that is redrawn while it works.

    Events bring the agents that come and go between two dumps; dumps bring what each is waiting for.
    """

    EVENTS = ("agent_started", "agent_finished", "agent_crashed", "todos")
    TEXT_EVENTS = ("model_started", "text", "reset")

    def __init__(self) -> None:
        self._agents: dict[str, _AgentRow] = {}

    def hear(self, event: answers.Event) -> None:
        if event["type"] not in (*self.EVENTS, *self.TEXT_EVENTS) or event["task"] is None:
            return
        agent, data = self._agent(event["task"], event["key"]), event["data"]
        match event["type"]:
            case "agent_started":
                agent.parent = data.get("parent")
            case "agent_crashed":
                agent.status, agent.detail = "restarting", one_line(data["reason"])
                agent.restarts += bool(data["restarting"])
            case "text":
                agent.writing = (agent.writing + data["text"])[-_TAIL:]
            case "model_started" | "reset":
                agent.writing = ""
            case "todos":
                agent.todos = data["todos"]
            case "agent_finished":
                agent.status, agent.detail, agent.finished = data["status"], failure(data), True
                agent.tokens, agent.cost = tokens_in(data["usage"]), data["usage"].get("cost", 0)

    def see(self, actors: Sequence[answers.Actor]) -> None:
        task_of = {actor["key"]: actor["task_id"] for actor in actors if "task_id" in actor}
        for actor in actors:
            if "task_id" not in actor or (agent := self._agent(actor["task_id"], actor["key"])).finished:
                continue
            agent.parent = agent.parent or task_of.get(actor.get("parent_key") or "")
            agent.status, agent.detail = actor["status"], styled(actor["waiting_on"] or "", dim=True)
            agent.tokens, agent.cost = actor.get("tokens", 0), actor.get("cost", 0.0)
            agent.restarts = max(agent.restarts, actor["restarts"])
            agent.todos = actor.get("todos", agent.todos)

    def lines(self, title: str) -> list[str]:
        root = _AgentRow("", "")
        return list(
            tree(
                [root, *self._agents.values()],
                lambda agent: agent.id,
                lambda agent: agent.parent if agent.parent in self._agents else root.id,
                lambda agent: [title] if agent is root else agent.lines(),
            )
        )

    def _agent(self, task: str, key: str | None) -> _AgentRow:
        return self._agents.setdefault(task, _AgentRow(task, agent_name(key)))
