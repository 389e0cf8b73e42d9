"""Python means the same in a fused module as in a plain one, although it is recorded against stand-ins."""

import enum
import threading
import weakref
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

from tests.tuner.torch.fusion.models import SHAPE, assert_close, assert_same, fused, infer, written

Pair = namedtuple("Pair", "first second")


class Stage(enum.Enum):
    EARLY = 1

    def gain(self):
        return 1


class Plain(enum.Enum):
    ONE = 1


class Options(enum.Enum):
    USUAL = [1]  # noqa: RUF012


class Unequal:
    def __ne__(self, other):
        return False


class Backwards:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        return index + 1

    def __reversed__(self):
        return iter([5, 3])


class Disguised:
    __class__ = Backwards


class PerThread(threading.local):
    gain = 1


OWNER = nn.Conv2d(1, 3, 1)


def by_class(self, x):
    match self.value:
        case tuple():
            return 2
    return 1


def by_length(self, x):
    match self.value:
        case [_, _]:
            return 2
    return 1


def with_gain(table):
    table.gain = 2
    return table


# What `self.value` holds, and a factor that the module computes.
FACTORS = {
    "class pattern": (Pair(1, 2), by_class),
    "sequence pattern": (Pair(1, 2), by_length),
    "legacy tensor type": (None, lambda self, x: 1 + isinstance(x, torch.FloatTensor)),
    "buffer": (None, lambda self, x: 1 + isinstance(self.channel, nn.Buffer)),
    "own inequality": (Unequal(), lambda self, x: 1 + (self.value != 0)),
    "own reversal": (Backwards(), lambda self, x: next(reversed(self.value))),
    "proxy's class": (Disguised(), lambda self, x: 1 + isinstance(self.value, Backwards)),
    "enum's class": (Plain.ONE, lambda self, x: 1 + (self.value.__class__ is Plain)),
    "constant's class": (b"", lambda self, x: 1 + (self.value.__class__ is bytes)),
    "size's class": (
        None,
        lambda self, x: 1 + (x.shape.__class__ is torch.Size and x.size(0).__class__ is int),
    ),
    "size and enum": (enum.IntEnum("Number", "ONE TWO").TWO, lambda self, x: 1 + (x.size(0) == self.value)),
    "reversed tensor": (None, lambda self, x: 1 + torch.is_tensor(reversed(x))),
    "dictionary's attribute": (with_gain(OrderedDict()), lambda self, x: getattr(self.value, "gain", 1)),
}


def scaled_by(factor, value):
    model = written(lambda self, x: self.conv(x).relu() * factor(self, x))
    model.value, model.channel = value, nn.Buffer(model.channel)
    return model


@pytest.mark.parametrize(("value", "factor"), FACTORS.values(), ids=FACTORS)
def test_the_same_answer(value, factor):
    plain = scaled_by(factor, value)
    assert_same(plain, fused(plain))


# The same, and then a change to the factor.
CHANGES = {
    "enum's method": (
        Stage.EARLY,
        lambda self, x: self.value.gain(),
        lambda model, patch: patch.setattr(Stage, "gain", lambda self: 2),
    ),
    "enum's value": (
        Options.USUAL,
        lambda self, x: self.value.value[0],
        lambda model, patch: patch.setattr(Options.USUAL, "_value_", [2]),
    ),
    "type of a key": (
        {1: None},
        lambda self, x: 1 + isinstance(next(iter(self.value)), float),
        lambda model, patch: setattr(model, "value", {1.0: None}),
    ),
    "children become one": (
        nn.Sequential(nn.Tanh(), nn.Tanh()),
        lambda self, x: len(list(self.value.children())),
        lambda model, patch: setattr(model.value, "1", model.value[0]),
    ),
}


@pytest.mark.parametrize(("value", "factor", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_shows(value, factor, change, monkeypatch):
    plain, x = scaled_by(factor, value), torch.randn(SHAPE)
    ours = fused(plain)
    before = infer(ours, x)
    for model in (ours, plain):
        change(model, monkeypatch)
    assert_same(plain, ours, x)
    assert not torch.allclose(infer(plain, x), before)


def test_a_weak_proxy_has_its_owners_attributes():
    proxy = weakref.proxy(OWNER)
    plain = scaled_by(lambda self, x: getattr(proxy, "out_channels", 1), None)
    assert_same(plain, fused(plain))


def test_a_threads_own_setting_shows():
    local = PerThread()
    plain = scaled_by(lambda self, x: local.gain, None)
    assert_same(plain, ours := fused(plain))
    local.gain = 2
    assert_same(plain, ours)


@pytest.mark.parametrize(
    "total", [lambda x: x.sum_to_size(1, *SHAPE[1:]), lambda x: torch.einsum("nchw->chw", x)]
)
def test_a_sum_that_becomes_a_view(total):
    def forward(self, x):
        other = x + 1
        summed, y = total(other), self.conv(other)
        return y + summed.mul_(2).expand_as(other)

    plain = written(forward)
    assert_same(plain, ours := fused(plain))
    assert_same(plain, ours, torch.randn(1, *SHAPE[1:]))


def test_whether_an_operation_returns_its_argument():
    plain = scaled_by(lambda self, x: 1 + (x.contiguous() is x), None)
    ours, x = fused(plain), torch.randn(SHAPE)
    for each in (x.mT, x):
        assert_close(infer(ours, each), infer(plain, each))


def test_a_plain_enum_and_inequality_of_modules_are_fused(epilogues):
    kinds = enum.Enum("Kind", "ONE TWO")
    plain = scaled_by(lambda self, x: self.value.value + (self.bn != self.conv), kinds.TWO)
    assert_same(plain, fused(plain))
    assert epilogues() == ["bias relu"]


def with_an_attribute(self, x):
    results = OrderedDict(y=self.conv(x).relu())
    results.gain = 2
    return results


def test_what_a_returned_container_holds_besides_its_items():
    assert infer(fused(written(with_an_attribute)), torch.randn(SHAPE)).gain == 2
    first, second = infer(fused(written(lambda self, x: 2 * ([self.conv(x).relu()],))), torch.randn(SHAPE))
    assert first is second


def test_an_input_that_is_changed_by_keyword_is_changed_once():
    plain = written(lambda self, x: self.conv(torch.sigmoid_(input=x)))
    assert_same(plain, fused(plain))
