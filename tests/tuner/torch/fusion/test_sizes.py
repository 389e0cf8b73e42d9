"""A new input size costs no recording."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tuner
from tests.tuner.torch.fusion.models import SHAPE, Block, assert_close, assert_same, fused, infer, written
from tuner.torch.fusion import entry

SHAPES = [(1 + width % 2, 4, 9 - width % 3, width) for width in range(6, 14)]


def padded_to_a_multiple(self, x):
    height, width = x.shape[-2:]
    padded = F.pad(x, (0, -width % 4, 0, math.ceil(height / 4) * 4 - height))
    return self.conv(padded).relu()[..., :height, :width]


def checks_its_input(self, x):
    assert (
        x.size(1) == 4 and x.numel() > 0 and isinstance(x.shape, torch.Size) and isinstance(x.shape[0], int)
    )
    return self.conv(x).relu()


AS_VALUES = {
    "resized": lambda self, x: F.interpolate(self.unpadded(x).relu(), size=x.shape[-2:], mode="bilinear"),
    "padded": padded_to_a_multiple,
    "checked": checks_its_input,
    "flattened": lambda self, x: self.conv(x).relu().view(x.size(0), -1) / (x.shape[2:].numel() - 0.5),
    "returned": lambda self, x: (self.conv(x).relu(), x.shape[1:], 2 * x.shape[0]),
}
AS_NUMBERS = {
    "loop": lambda self, x: [self.conv(x).relu() * step for step in range(x.shape[0])],
    "root": lambda self, x: self.conv(x).relu() * x.shape[3] ** 0.5 * math.sqrt(x.shape[2]) * 2 ** x.shape[0],
    "text": lambda self, x: self.conv(x).relu() * len(f"{x.shape[3]} {x.shape}"),
    "key": lambda self, x: self.conv(x).relu() * {1: 2, 2: 3}[x.shape[0]],
    "length": lambda self, x: self.conv(x).relu() * len(x),
    "groups": lambda self, x: F.conv2d(
        x.reshape(1, -1, *x.shape[2:]), x.new_ones(2, 4, 1, 1), groups=x.size(0)
    ),
    "result's": lambda self, x: (y := self.conv(x).relu()) * (1 + (y.shape[3] > 8)),
    "rank": lambda self, x: self.conv(x).relu() * x.squeeze().dim(),
    "pieces": lambda self, x: self.conv(x).relu() * len(x.split(4, 3)),
    "from a value": lambda self, x: self.conv(x).relu() * torch.arange((x > 0).sum()).shape[0] / 100,
}


@pytest.mark.parametrize("name", [*AS_VALUES, *AS_NUMBERS])
def test_code_that_reads_sizes(name, recordings, epilogues):
    plain = written((AS_VALUES | AS_NUMBERS)[name])
    ours = fused(plain)
    for shape in SHAPES:
        x = torch.randn(shape)
        assert_close(infer(ours, x), infer(plain, x))
    assert recordings == [ours]
    assert (len(epilogues()) == len(SHAPES)) == (name in AS_VALUES)


def test_a_branch_on_a_size_is_recorded_once_for_each_way(recordings):
    plain = written(lambda self, x: self.conv(x).relu() if x.shape[-1] % 2 else self.conv(-x))
    ours = fused(plain)
    for x in map(torch.randn, SHAPES):
        assert_close(infer(ours, x), infer(plain, x))
    assert len(recordings) == 2


def nested():
    inner = written(lambda self, x: (y := self.block(x)) / y.shape[-1])
    inner.block = Block()
    return nn.Sequential(inner).eval()


def test_the_parts_stay_fused_and_only_a_size_that_returns_is_recorded(recordings, epilogues):
    plain = nested()
    ours = fused(plain)
    for x in map(torch.randn, SHAPES):
        assert_close(infer(ours, x), infer(plain, x))
        assert len(epilogues()) == 3
    assert recordings == [ours, ours[0], ours[0].block]
    for x in map(torch.randn, SHAPES * (entry.CALLS_PER_SIZE[0] - 1)):
        infer(ours, x)
    assert recordings.count(ours) == 2


def test_db_only_asks_for_the_problems_that_a_survey_lists():
    plain, x = written(lambda self, x: (y := self.conv(x).relu()) / y.shape[-1]), torch.randn(1, 4, 5, 5)
    infer(ours := fused(plain), torch.randn(SHAPE))
    tuner.tune(infer(tuner.torch.problems, ours, x), device="cpu", trials=1)
    with tuner.options(find_mode="db-only"):
        assert_close(infer(ours, x), infer(plain, x))


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.conv(x.squeeze(0)).relu(),
        lambda self, x: F.normalize(x.squeeze(), dim=1) * self.channel,
    ],
)
def test_a_squeeze_that_takes_an_axis_only_in_a_later_call(forward):
    ours = fused(plain := written(forward))
    for images in (2, 1):
        assert_same(plain, ours, torch.randn(images, 4, 4, 6))
