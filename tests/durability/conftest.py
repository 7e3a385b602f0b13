import pytest

from tests.durability.rig import Desk


@pytest.fixture
def desk(tmp_path, faultline):
    faultline.control(tool_rounds=1)
    return Desk(tmp_path, faultline)
