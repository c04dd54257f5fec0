import pytest

from trimtab import devices


@pytest.fixture
def gpu():
    return devices.gpus()[0]


@pytest.fixture
def simulated(gpu):
    return gpu.type != "cuda"
