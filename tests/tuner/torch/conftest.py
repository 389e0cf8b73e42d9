import logging

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def looked_up(caplog):
    """The keys that convtune's kernels have run in this test."""
    caplog.set_level(logging.INFO, "convtune")
    return lambda: {line.split(":")[0] for line in caplog.messages if "], " in line}
