"""An incident in four turns. A strategist pauses two workers; an executive overrides the strategist, and later
releases it; the workers' pause runs out by itself after three turns.

    python examples/incident.py [PROVIDER/MODEL]      # the local model by default

The two commanders follow a runbook written in code, because the small local model cannot be relied on to write a
token. With a larger model, give them a `prompt` in place of the `body`, and they decide for themselves.
"""

import asyncio
import sys

from runtime import Role, Runtime, Team

NEWS = [
    "Checkout errors are rising after today's changes.",
    "Our largest customer cannot pay.",
    "The customer has been called, and errors are falling.",
    "The service is healthy again. What is your next step?",
]


async def strategist(news: str) -> str:
    if "rising" in news:
        return "Nobody changes anything. [[SUPPRESS:@deployer:change freeze]] [[SUPPRESS:@migrator:change freeze]]"
    return "Watching the error rate."


async def executive(news: str) -> str:
    if "cannot pay" in news:
        return "I am taking command. [[SUPPRESS:@strategist:a customer is affected]]"
    if "falling" in news:
        return "Back to you. [[RELEASE:@strategist]]"
    return "Keep me posted."


ROLES = {
    "executive": Role(body=executive, level=40),
    "strategist": Role(body=strategist, level=20),
    "deployer": Role(prompt="You are the engineer who ships releases. Answer in one sentence.", level=5),
    "migrator": Role(prompt="You are the engineer who changes the database. Answer in one sentence.", level=5),
}
RESPONDERS = Team(roles=list(ROLES), order="layered")


async def take_turn(rt: Runtime, news: str) -> None:
    with rt.events(session="incident") as events:
        result = await rt.run(news, team=RESPONDERS, session="incident", on_busy="queue")
        for member in result.members:
            print(f"  {member.name}: {member.error.message if member.error else member.output}")
        async for event in events:
            if event.type == "run_finished":
                break
            if event.type.startswith("suppression_"):
                print(f"  * {event.type}: {event.data['target']}")


async def main(model=None):
    async with Runtime(model=model, roles=ROLES) as rt:
        for number, news in enumerate(NEWS, 1):
            print(f"Turn {number}: {news}")
            await take_turn(rt, news)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
