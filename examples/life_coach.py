"""Four specialists weigh a promotion. Each reports, and their conflicts are resolved into one response.

python examples/life_coach.py [PROVIDER/MODEL]      # the local model by default
"""

import asyncio
import sys

from runtime import Role, Runtime, Team

QUESTION = "I have been offered a promotion with 20% more pay, but I would work 55 hours a week. Should I take it?"


def specialist(concern: str, priority: int) -> Role:
    return Role(prompt=f"You are a life coach. You advise only on {concern}. Be brief.", priority=priority)


ROLES = {
    "career": specialist("careers: growth, skills and opportunity", priority=4),
    "finance": specialist("money: income, savings and risk", priority=3),
    "wellness": specialist("health: sleep, stress and exercise", priority=2),
    "relationship": specialist("relationships: family, partner and friends", priority=1),
}
# With consult=1 they also read each other's reports, and revise. An arbiter matches conflicts by meaning.
COACHES = Team(roles=list(ROLES), policy="resolve")


async def main(model=None):
    async with Runtime(model=model, roles=ROLES) as rt:
        result = await rt.run(QUESTION, team=COACHES)
    if result.error:
        sys.exit(result.error.message)
    print(result.output)
    for warning in result.warnings:
        print(f"Warning: {warning}", file=sys.stderr)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
