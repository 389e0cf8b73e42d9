"""What real models' code does, and fusion must get through."""

import contextvars
import dataclasses
import enum
import inspect
import weakref
from collections import namedtuple

import pytest
import torch
from torch import nn

import tuner
from tests.tuner.torch.fusion.models import SHAPE, assert_close, assert_same, fused, infer, written

SETTING = contextvars.ContextVar("setting", default=1)
Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Output:
    sample: torch.Tensor
    extras: list


class Registry(dict):
    def of(self, module):
        return super().get(str(module.__class__), 3) * self["gain"]


REGISTRY = Registry(gain=2)


def with_a_setting(self, x):
    token = SETTING.set(SETTING.get() + 1)
    try:
        return self.conv(x).relu() * SETTING.get()
    except ValueError:
        return x
    finally:
        SETTING.reset(token)


def through_a_slice(self, x):
    for layer in self.layers[1:]:
        x = layer(x)
    return self.sequence[:-1](x)


class Action(enum.StrEnum):
    WARN = "warn"

    def describe(self):
        return self.name


def imports_a_sibling(self, x):
    from .models import SETTINGS

    return self.conv(x).relu() * SETTINGS["gain"]


FUSED = {
    "try and a context variable": with_a_setting,
    "slices": through_a_slice,
    "signature": lambda self, x: self.conv(x).relu() * len(inspect.signature(self.bn.forward).parameters),
    "limits of a type": lambda self, x: self.conv(x).relu().clamp(max=torch.finfo(x.dtype).eps),
    "subclass of dict": lambda self, x: self.conv(x).relu() * REGISTRY.of(self),
    "enum of strings": lambda self, x: self.conv(x).relu() * (1 + (Action.WARN == "warn")),
    "relative import": imports_a_sibling,
    "field": lambda self, x: (Output(y := self.conv(x).relu(), []).sample, Pair(y, None)[0]),
    "named tuple": lambda self, x: Pair(self.conv(x).relu(), second=x),
}


@pytest.mark.parametrize("forward", FUSED.values(), ids=FUSED)
def test_it_is_fused_and_follows_changes(forward, epilogues, monkeypatch):
    plain = written(forward)
    plain.layers, plain.sequence = nn.ModuleList([nn.Tanh(), plain.conv]), nn.Sequential(nn.ReLU(), nn.Tanh())
    assert_same(plain, ours := fused(plain))
    assert epilogues() == ["bias relu"]
    monkeypatch.setitem(REGISTRY, "gain", 5)
    for model in (plain, ours):
        model.layers.append(nn.Sigmoid())
    context = contextvars.copy_context()
    context.run(SETTING.set, 7)
    context.run(assert_same, plain, ours)


def test_a_dataclass_is_returned(epilogues):
    plain, x = written(lambda self, x: Output(self.conv(x).relu(), extras=[x])), torch.randn(SHAPE)
    found = infer(fused(plain), x)
    assert_close(vars(found), vars(infer(plain, x)))
    assert type(found) is Output and found.extras[0] is x and epilogues() == ["bias relu"]


def test_a_field_that_may_be_none_is_not_guessed():
    plain = written(lambda self, x: (self.conv(x).relu(), 1 + (Pair(x, None).second is None)))
    assert_same(plain, fused(plain))


def falls_back_on_an_error(self, x):
    self.channel.add_(self.count) if self.count else None
    try:
        return self.unpadded(x).relu() * self.channel
    except RuntimeError:
        return x * self.channel


@pytest.mark.parametrize("changes_state", [0, 1])
def test_a_handler_still_catches_an_error_of_a_later_call(changes_state):
    plain = written(falls_back_on_an_error)
    plain.count = changes_state
    assert_same(plain, ours := fused(plain))
    assert_same(plain, ours, torch.randn(1, 4, 2, 2))


class Forwarding:
    def __getattr__(self, name):
        try:
            return object.__getattribute__(self, "missing")
        except AttributeError:
            if name != "gain":
                raise
            return 2


def sets_a_variable(self, x):
    SETTING.set(5)
    return self.conv(x).relu()


def test_what_needs_its_handler_or_leaves_a_setting_runs_its_own_code():
    plain = written(lambda self, x: self.conv(x).relu() * getattr(self.count, "gain", 1))
    plain.count = Forwarding()
    assert_same(plain, fused(plain))
    (context := contextvars.copy_context()).run(infer, fused(written(sets_a_variable)), torch.randn(SHAPE))
    assert context[SETTING] == 5


def with_cached_frames(self, x, cache, position):
    for _ in range(2):
        index, last = position[0], x[:, :, -2:].clone()
        x = self.conv(x if cache[index] is None else torch.cat([cache[index], x], 2)).relu()
        cache[index] = last
        position[0] += 1
    return x


def test_a_cache_in_a_list(epilogues, recordings):
    plain = written(with_cached_frames)
    both, caches = (fused(plain), plain), ([None, None], [None, None])
    for _ in range(4):
        x, positions = torch.randn(SHAPE), ([0], [0])
        assert_close(*map(infer, both, (x, x), caches, positions))
        assert_close(*caches)
        assert positions[0] == [2] and epilogues() == ["bias relu"] * 2
    assert len(recordings) == 2


def test_a_cache_that_fills_up_is_no_new_size(recordings, epilogues):
    def forward(self, x, cache):
        cache[0] = torch.cat([cache[0], x], 2)[:, :, -2:]
        return self.conv(cache[0]).relu() * cache[0].shape[2]

    ours, cache = fused(written(forward)), [torch.zeros(2, 4, 0, 6)]
    for _ in range(6):
        infer(ours, torch.randn(2, 4, 1, 6), cache)
    assert len(recordings) == 4 and len(epilogues()) == 6


def test_a_caches_old_tensor_is_freed_in_its_turn(monkeypatch):
    ours, x, cache = fused(written(with_cached_frames)), torch.randn(SHAPE), [None, None]
    for _ in range(2):
        infer(ours, x, cache, [0])
    old, is_alive = weakref.ref(cache[0]), []
    monkeypatch.setattr(
        "tuner.torch.fused.Convolution.by_convtune", lambda *_: is_alive.append(old() is not None)
    )
    infer(ours, x, cache, [0])
    assert is_alive == [True, False]


def test_two_lists_that_become_one():
    def forward(self, x, written_to, read):
        written_to[0] = 2
        return self.conv(x).relu() * read[0]

    plain, x = written(forward), torch.randn(SHAPE)
    infer(ours := fused(plain), x, [1], [1])
    assert_close(*[infer(model, x, *2 * [[1]]) for model in (ours, plain)])


def test_an_exported_module(epilogues):
    plain = written(lambda self, x: (self.bn(self.conv(x)) + x).relu())
    ours = tuner.torch.convert(
        torch.export.export(plain, (torch.randn(SHAPE),)).module(), fuse=True, force=True
    )
    assert_same(plain, ours)
    assert epilogues() == ["bias norm residual relu"]
