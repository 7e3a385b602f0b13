"""Fan-outs in which a member fails, and plans."""

from runtime import Team

from ..runs import cancel_then_retry, check_answer, excuses, finish, submit
from .agents import write_script


async def team(world):
    job, policy = world.new_name("team"), world.random.choice(["merge", "merge", "all", "first"])
    members = [{"role": "clerk", "subtask": f"job {job}.{n}"} for n in range(3)]
    for n in range(3):
        write_script(world, f"{job}.{n}", depth=0)
    failure = world.random.choice([None, "refused", "crashed"])
    if failure == "refused":
        world.model.scripts[f"{job}.2"] = ["refuse"]
    elif failure == "crashed":
        members[2]["role"] = "broken"
    synthesizer = world.random.choice([None, "synthesizer"]) if policy == "merge" else None
    await submit(world, job, f"job {job}", team=Team(roles=members, policy=policy, synthesizer=synthesizer))
    result = await finish(world, job, may_end_with=["incomplete"] * (policy == "all") + ["no_answer"])
    for n, member in enumerate(result.members):
        check_answer(world, f"{job}.{n}", member)
        causes = excuses(world) | {failure if n == 2 else None, "cancelled" if policy == "first" else None}
        if member.status != "completed":
            world.require(member.error.kind in causes, "isolation", f"{member.name} of {job} met {member.error}")
            is_named = any(member.name in each for each in result.warnings)
            world.require(is_named, "whole", f"the warnings of {job} do not name {member.name}")
        elif policy != "first" and not synthesizer:
            is_kept = member.output in (result.output or result.partial or "")
            world.require(is_kept, "isolation", f"{job} has lost the answer of {member.name}")
    if policy == "all" and failure:
        world.require(result.output is None, "whole", f"{job} passed off two answers of three as all")


async def retried_team(world):
    job = world.new_name("team")
    members = [{"role": "clerk", "subtask": f"job {job}.{n}"} for n in range(2)]
    for n in range(2):
        write_script(world, f"{job}.{n}")
    await submit(world, job, f"job {job}", team=Team(roles=members, order=world.random.choice(["parallel", "layered"])))
    for n, member in enumerate((await cancel_then_retry(world, job, may_end_with=["no_answer"])).members):
        check_answer(world, f"{job}.{n}", member)


async def plan(world):
    job = world.new_name("plan")
    for n in (1, 2, 3):
        write_script(world, f"{job}.step{n}", depth=0)
    await submit(world, job, f"job {job}", role="boss", plan=True)
    result = await finish(world, job, may_end_with=["incomplete"])
    world.require(result.status == "completed" or excuses(world), "lost work", f"{job} met {result.error}")
    if result.status == "completed":
        first, second, third = result.members
        inputs = "\n\n".join(world.model.heard[third.output])
        world.require(first.output in inputs and second.output in inputs, "plans", f"step 3 of {job} lacked an input")
