"""Fixtures that start the fake model service."""

import pytest

from tests.support.faultline import Faultline


@pytest.fixture
def faultline():
    """A fresh service with no faults, which records the requests that it receives."""
    with Faultline(record=5000) as service:
        yield service


@pytest.fixture
def second_faultline():
    """Another, for fallbacks."""
    with Faultline(record=5000) as service:
        yield service
