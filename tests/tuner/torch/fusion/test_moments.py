"""A large convolution hands its result's moments to the norm after it."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tuner
from tests.tuner.torch.fusion.models import SHAPE, assert_same, fused, written
from tests.tuner.torch.fusion.test_training import NORMS, STEPS, Unit, assert_near, outcome, plain_step
from tuner.torch.fusion import layouts, moments

LAST = torch.channels_last


@pytest.fixture(autouse=True)
def all_layers_are_large(monkeypatch):
    monkeypatch.setattr(moments, "_MIN_BYTES", 0)
    monkeypatch.setattr(layouts, "is_faster_channels_last", lambda device, dtype: True)


def with_moments(keys):
    return sorted(key.partition("-")[0] for key in keys if "moments" in key)


@pytest.mark.parametrize("name", ["batch", "instance", "group"])
def test_every_kind_of_step_is_pytorchs(name, looked_up, path):
    plain = nn.Sequential(Unit(NORMS[name](), nn.SiLU(), adds=True), nn.Conv2d(4, 4, 3), NORMS[name]())
    ours, x = fused(plain.to(memory_format=LAST)), torch.randn(SHAPE).to(memory_format=LAST)
    for step in STEPS:
        assert_near(outcome(step, ours, x), outcome(step, plain, x))
        assert step is not plain_step or with_moments(looked_up()) == ["fwd", "fwd", "norm", "norm"]


def changes_it_through_a_view(self, x):
    y = self.conv(x)
    y[:, :2] += 3
    return F.group_norm(y, 2).relu()


def feeds_several(self, x):
    y = self.conv(x) + x
    return F.silu(F.group_norm(y, 2)) + F.instance_norm(y) + self.bn(y) + y


@pytest.mark.parametrize(("forward", "calls"), [(changes_it_through_a_view, 0), (feeds_several, 3)])
def test_a_norm_only_takes_the_moments_of_what_it_reads(forward, calls, looked_up):
    plain = written(forward).train().to(memory_format=LAST)
    assert_same(plain, fused(plain), torch.randn(SHAPE).to(memory_format=LAST))
    assert len(with_moments(looked_up())) == calls


def test_what_a_survey_lists_is_enough_for_db_only(looked_up):
    plain, x = Unit(NORMS["batch"](), nn.ReLU()).to(memory_format=LAST), torch.randn(SHAPE)
    assert not with_moments(problem.key for problem in tuner.torch.problems(plain, x, fuse=True))
    tuner.tune(tuner.torch.problems(plain, x.requires_grad_(), fuse=True), trials=1)
    with tuner.options(find_mode="db-only"):
        assert_near(outcome(plain_step, fused(plain), x.detach()), outcome(plain_step, plain, x.detach()))
    assert looked_up() and not with_moments(looked_up())


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["batch", "group"])
def test_a_step_under_autocast(name, looked_up):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    norm = nn.BatchNorm2d(64) if name == "batch" else nn.GroupNorm(8, 64)
    plain = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), norm, nn.SiLU()).to("cuda", memory_format=LAST)
    ours, x, results = fused(plain), torch.randn(4, 32, 64, 64, device="cuda").to(memory_format=LAST), []
    for model in (ours, ours, plain):
        with torch.autocast("cuda", torch.bfloat16, model is ours):
            y = model(x)
        results.append([y, *torch.autograd.grad(y.float().square().mean(), (model[0].weight, model[1].bias))])
    for found, exact in zip(*results[1:], strict=True):
        assert (found - exact).norm() < 0.02 * exact.norm()
    assert with_moments(looked_up()) == ["fwd", "norm"]
