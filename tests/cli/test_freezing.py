import asyncio
import gc
import sys
from types import ModuleType

import pytest

from runtime.daemon._freezing import imports_frozen


def is_collected(thing):
    return any(each is thing for each in gc.get_objects())


@pytest.mark.virtual_time
async def test_a_late_sdk_is_frozen_but_the_work_after_it_is_not(monkeypatch):
    early = ModuleType("early")
    with imports_frozen():
        assert not is_collected(early)
        sdk = [ModuleType(f"some_sdk_{number}") for number in range(150)]
        for module in sdk:
            monkeypatch.setitem(sys.modules, module.__name__, module)
        await asyncio.sleep(5)
        assert not is_collected(sdk[0])

        work = [[]]
        monkeypatch.setitem(sys.modules, "small", ModuleType("small"))
        await asyncio.sleep(5)
        assert is_collected(work)
    assert is_collected(early)
    gc.freeze()  # as conftest.py had it
