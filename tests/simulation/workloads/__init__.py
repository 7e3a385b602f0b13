"""The clients. Each does one piece of work through the public API, and checks what it was promised."""

from . import agents, durable, sessions, teams

WORKLOADS = [
    *(agents.agent, agents.messages, agents.cancel_and_retry, agents.fork, agents.endless, agents.deadline),
    *(agents.stream, agents.forget, teams.team, teams.plan, durable.workflow, durable.actors),
    *(
        agents.overflow,
        teams.retried_team,
        durable.retried_workflow,
        durable.order,
        durable.relay,
        durable.ending_actor,
    ),
    *(sessions.turns, sessions.steers, sessions.interrupt, sessions.budget),
    *(sessions.operator_suppresses, sessions.boss_suppresses),
]
