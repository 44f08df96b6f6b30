import pytest

import cudaep
from tests.observe.layers import LIMIT, layers


@pytest.fixture
def resident():
    with cudaep.Session(layers()) as session:
        yield session


@pytest.fixture
def paged():
    with cudaep.Session(layers(), memory_limit=LIMIT) as session:
        yield session
