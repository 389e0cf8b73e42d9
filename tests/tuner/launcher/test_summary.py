import pytest

pytest.importorskip("torch")

from tuner import Problem
from tuner.launcher.summary import summary_of
from tuner.torch import Usage

FIRST, SECOND, THIRD = (Problem(n=n, c=1, k=1, input=(4, 4), filter=(1, 1)) for n in (1, 2, 3))


def test_the_saving_counts_only_measured_calls_that_were_served_and_takes_losses_off():
    rows = [
        Usage(FIRST, 1000, "direct", "user", pytorch_us=30, convtune_us=10),
        Usage(FIRST, 5, "pytorch", "its kernel was still compiling", pytorch_us=30, convtune_us=10),
        Usage(SECOND, 100, "direct", "user", pytorch_us=10, convtune_us=20),
        Usage(THIRD, 7, "direct", "predicted"),
    ]
    assert summary_of(rows) == [
        "served 1,107 of 1,112 convolution calls: direct 1,107",
        "saved 19.00 ms of GPU time: the 1,100 measured calls would take PyTorch 31.00 ms",
        f"  20.00 ms (3.00x) on {FIRST}",
        "5 stayed with PyTorch: its kernel was still compiling",
        "untuned problems: 1. `convtune tune --misses` tunes them",
    ]
    assert summary_of(rows[2:3])[1].startswith("lost 1.00 ms")
    assert not any("GPU time" in line for line in summary_of(rows[3:]))
