"""Programs drawn from a seed are killed at moments drawn from it. The model refuses any invalid conversation."""

import re
from collections import Counter
from contextlib import suppress
from random import Random

import pytest

from tests.foreign.simulation import MESSAGES, PROTOCOLS, RESPONSES, Habits, Killed, World


def draw(random, protocol):
    """The habits of a program, its tasks, and the model's script for each."""

    def chance(share=0.3):
        return random.random() < share

    by_reference = protocol == RESPONSES and chance(0.5)
    habits = Habits(
        protocol, by_reference, protocol == MESSAGES and chance(0.5), chance(), random.choice([0, 0, 0, 1, 2]),
        chance(), chance(0.2), chance(0.15), chance(0.5), chance(0.5),
    )  # fmt: skip
    scripts = {}

    def script(task, depth):
        steps, may_hand_off = [], True
        scripts[task] = steps
        for _ in range(random.randint(0, 4 - depth)):
            kind = random.choice(["work", "work", "work", "words", "hand-off", "ask"])
            if kind == "ask" and depth < 2:
                names = [f"part {random.randint(1, 2)} of {task}" for _ in range(random.randint(1, 2))]
                steps.append([f"ask {x if x in scripts else script(x, depth + 1)}" for x in names])
            elif kind == "hand-off" and may_hand_off:
                steps.append(["work"] * chance() + ["transfer_to_back"])
                may_hand_off = False
            else:
                steps.append([] if kind == "words" else ["work"] * random.randint(1, 2))
        steps.append(["final_result"] * chance())
        return task

    tasks = [script(f"order {n}", 0) for n in range(1001, 1001 + random.randint(1, 3))]
    return habits, tasks, scripts


def check(seed, protocol, **options):
    random = Random(seed)
    habits, tasks, scripts = draw(random, protocol)
    program = random.choice([World.agents, World.in_turn])
    plain, world = World(habits, scripts, Random(seed)), World(habits, scripts, random, **options)
    plain.run(program(plain, tasks))
    for _ in range(random.randint(1, 6)):
        with suppress(Killed):
            world.run(program(world, tasks), random.randint(1, plain.moves))
    answers = world.run(program(world, tasks))

    assert [re.sub(r" by .*", "", each) for each in answers] == [f"step {len(scripts[x]) - 1} of {x}" for x in tasks]
    assert not world.paid - plain.paid, "a reply was paid for again"
    assert not world.warnings
    requests = len(world.sent)
    assert world.run(program(world, tasks)) == answers
    assert len(world.sent) == requests
    return plain, world


def check_continued(seed, protocol):
    plain, world = check(seed, protocol)
    assert set(world.nonces.values()) <= {1}, "a tool call was repeated"
    assert not world.effects - plain.effects
    known = {nonce: text for nonce, text in world.model.results.items() if "outcome unknown" not in text}
    assert known.items() <= world.delivered.items()
    assert world.delivered.keys() <= known.keys(), "a result that the program had sent was lost"
    assert set(Counter(x for x in known.values() if " by " in x).values()) <= {1}, "two calls shared one subagent"
    if world.habits.asks_again:
        assert world.paid == plain.paid


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    "seeds", [range(6), pytest.param([*range(6, 66), 80, 108, 177], marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_no_number_of_kills_repeats_a_tool_call_or_a_paid_reply(protocol, seeds):
    for seed in seeds:
        try:
            check_continued(seed, protocol)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_replay_runs_every_tool_again_and_pays_for_no_reply_again(protocol):
    for seed in range(3):
        plain, world = check(seed, protocol, replay=True)
        assert world.paid == plain.paid
        assert not plain.effects + plain.effects - world.effects
        assert not any("outcome unknown" in each for each in world.model.results.values())
