"""The tests' own way to wait."""

import asyncio

import pytest

from tests.support.waiting import until, until_blocking

pytestmark = pytest.mark.virtual_time


async def test_it_gives_the_first_true_answer_of_a_plain_or_async_function():
    answers = iter([None, [], "plain", 0, "async", "", "blocking"])
    assert await until(lambda: next(answers)) == "plain"
    assert await until(lambda: asyncio.sleep(1, next(answers))) == "async"
    assert until_blocking(lambda: next(answers)) == "blocking"


async def test_a_failure_says_what_it_waited_for():
    async def never_answers():
        await asyncio.Event().wait()

    rows = []
    with pytest.raises(AssertionError, match=r"waited 60 s for .*lambda: rows.*last saw \[\]"):
        await until(lambda: rows)
    with pytest.raises(AssertionError, match="`never_answers`, and last saw 'no answer'"):
        await until(never_answers)
    with pytest.raises(AssertionError, match=r"waited 0 s for .*lambda: rows"):
        until_blocking(lambda: rows, within=0)


async def test_a_timeout_in_the_function_is_its_own():
    with pytest.raises(TimeoutError):
        await until(lambda: asyncio.wait_for(asyncio.sleep(2), 1))
