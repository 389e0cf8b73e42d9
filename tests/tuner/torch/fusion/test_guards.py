"""A fused module does what its own code would do now, whatever has been changed since it was recorded."""

import random
import types

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize

from tests.tuner.torch.fusion import models
from tests.tuner.torch.fusion.models import SHAPE, Block, assert_close, assert_same, fused, infer, network


class Shifted(nn.ReLU):
    def forward(self, x):
        return super().forward(x) + 1


def optimiser_step(model, amount):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, amount)
    torch.optim.AdamW(model.parameters(), lr=0.05, fused=True).step()


def update_in_inference_mode(model, amount):
    with torch.inference_mode():
        model[0].conv2.weight.mul_(amount)


def drop_statistics(model, amount):
    model[0].bn1.track_running_stats = False
    model[0].bn1.running_mean = model[0].bn1.running_var = None


def patch_forward(layer, amount):
    original = layer.forward
    layer.forward = lambda x: original(x) * amount


def wrap_around(model, amount):
    def convolve(self, x, weight, bias):
        return F.conv2d(F.pad(x, (1, 1, 1, 1), mode="circular"), weight, bias)

    model[0].conv1._conv_forward = types.MethodType(convolve, model[0].conv1)


def offload(model, amount):
    """The filter is there only during the layer's call."""

    def load(layer, inputs):
        layer.weight.data.fill_(amount)

    def unload(layer, inputs, output):
        layer.weight.data.zero_()

    model[6].register_forward_pre_hook(load)
    model[6].register_forward_hook(unload)


MODEL_CHANGES = {
    "optimiser": optimiser_step,
    "inference mode": update_in_inference_mode,
    "data in place": lambda model, amount: model[1].weight.data.mul_(amount),
    "data replaced": lambda model, amount: setattr(model[2].weight, "data", model[2].weight * amount),
    "new parameter": lambda model, amount: setattr(model[4], "bias", nn.Parameter(torch.ones(6) * amount)),
    "bias appears": lambda model, amount: setattr(
        model[0].conv1, "bias", nn.Parameter(torch.ones(4) * amount)
    ),
    "bias goes": lambda model, amount: setattr(model[0].conv2, "bias", None),
    "statistics": lambda model, amount: model[2].running_var.mul_(amount),
    "frozen statistics": lambda model, amount: model[7].running_mean.add_(amount),
    "no statistics": drop_statistics,
    "epsilon": lambda model, amount: setattr(model[5], "eps", amount),
    "norm trains": lambda model, amount: model[0].bn2.train(not model[0].bn2.training),
    "dropout trains": lambda model, amount: model[5].drop.train(not model[5].drop.training),
    "slope": lambda model, amount: setattr(model[3], "negative_slope", amount),
    "geometry": lambda model, amount: vars(model[0].conv1).update(padding=(2, 2), dilation=(2, 2)),
    "padding mode": lambda model, amount: setattr(model[0].conv1, "padding_mode", "reflect"),
    "shadowed default": lambda model, amount: setattr(model[0], "gain", amount),
    "attribute appears": lambda model, amount: setattr(model[0], "extra", amount),
    "config": lambda model, amount: setattr(model[0].config, "adds", not model[0].config.adds),
    "dictionary": lambda model, amount: model[0].config.gains.update(all=amount),
    "list": lambda model, amount: model[0].gains.append(amount),
    "partial": lambda model, amount: model[0].finish.keywords.update(other=amount),
    "child replaced": lambda model, amount: setattr(model[0], "relu", nn.Tanh()),
    "child appended": lambda model, amount: model[0].shortcut.append(nn.Tanh()),
    "class swapped": lambda model, amount: setattr(model[5], "act", Shifted()),
    "class assigned": lambda model, amount: setattr(model[3], "__class__", Shifted),
    "layer patched": lambda model, amount: patch_forward(model[0].conv2, amount),
    "norm patched": lambda model, amount: patch_forward(model[2], amount),
    "block patched": lambda model, amount: patch_forward(model[0], amount),
    "root patched": patch_forward,
    "method patched": wrap_around,
    "hook": lambda model, amount: model[0].bn1.register_forward_hook(lambda _, x, y: y * amount),
    "pre-hook": lambda model, amount: model[3].register_forward_pre_hook(lambda _, x: x[0] - amount),
    "hook on a block": lambda model, amount: model[0].register_forward_hook(lambda _, x, y: y + amount),
    "hook on the root": lambda model, amount: model.register_forward_hook(lambda _, x, y: y + amount),
    "offloading": offload,
    "parametrization": lambda model, amount: parametrize.register_parametrization(
        model[0].shortcut[0], "weight", nn.Sigmoid()
    ),
}


def scaled(owner, name):
    def change(patch, amount):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *arguments, **named: original(*arguments, **named) * amount)

    return change


def hook_everything(patch, amount):
    def hook(module, inputs, output):
        return output * amount if isinstance(module, nn.LeakyReLU) else None

    patch.setitem(nn.modules.module._global_forward_hooks, -1, hook)


# These reach both models at once.
PROCESS_CHANGES = {
    "class default": lambda patch, amount: patch.setattr(Block, "gain", amount),
    "property": lambda patch, amount: patch.setattr(Block, "total_gain", property(lambda self: amount)),
    "global": lambda patch, amount: patch.setitem(models.SETTINGS, "gain", amount),
    "global rebound": lambda patch, amount: patch.setattr(models, "SETTINGS", {"gain": amount}),
    "code": lambda patch, amount: patch.setattr(nn.GELU.forward, "__code__", (lambda self, x: -x).__code__),
    "layer class": scaled(nn.Conv2d, "forward"),
    "base class": scaled(nn.modules.batchnorm._BatchNorm, "forward"),
    "call": scaled(nn.LeakyReLU, "__call__"),
    "functional": scaled(F, "conv2d"),
    "under the functional": scaled(torch, "batch_norm"),
    "tensor method": scaled(torch.Tensor, "rsqrt"),
    "global hook": hook_everything,
}


def apply(name, amount, both, patch):
    if name in PROCESS_CHANGES:
        PROCESS_CHANGES[name](patch, amount)
    else:
        for model in both:
            MODEL_CHANGES[name](model, amount)


def outputs(both, x):
    """With the same random numbers for each, and with the statistics that a norm in training moves."""
    results = []
    for model in both:
        torch.manual_seed(1)
        results.append((infer(model, x), dict(model.named_buffers())))
    return results


@pytest.mark.parametrize("name", [*MODEL_CHANGES, *PROCESS_CHANGES])
def test_each_change_shows(name, monkeypatch):
    plain, x = network(), torch.randn(SHAPE)
    both = fused(plain), plain
    before = infer(both[0], x)
    apply(name, 1.7, both, monkeypatch)
    ours, theirs = outputs(both, x)
    assert_close(ours, theirs)
    assert not torch.allclose(ours[0], before, atol=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_random_changes(seed, monkeypatch, epilogues):
    choose, plain = random.Random(seed), network()
    both = fused(plain), plain
    for name in choose.choices([*MODEL_CHANGES, *PROCESS_CHANGES], k=7):
        shape = choose.choice([SHAPE, SHAPE, (1, 4, 5, 7)])
        x = torch.randn(shape).to(memory_format=choose.choice([torch.contiguous_format, torch.channels_last]))
        assert_close(*outputs(both, x))
        apply(name, choose.uniform(0.8, 1.2), both, monkeypatch)
        assert_close(*outputs(both, x))
    assert epilogues()


def test_weight_norm_is_fused_and_followed(epilogues):
    plain = nn.Sequential(parametrizations.weight_norm(nn.Conv2d(4, 4, 3)), nn.LeakyReLU()).eval()
    ours = fused(plain)
    for _ in range(2):
        assert_same(plain, ours)
        assert epilogues() == ["bias leaky_relu"]
        for model in (ours, plain):
            model[0].parametrizations.weight.original0.data.mul_(2)


def test_fusion_returns_when_a_hook_goes(epilogues):
    plain = network()
    ours, kept = fused(plain), []
    with ours[0].conv1.register_forward_hook(lambda _, x, y: kept.append(y)):
        assert_same(plain, ours, x := torch.randn(SHAPE))
    assert_close(kept, [infer(plain[0].conv1, x)])
    assert epilogues() == ["norm", "bias", "batch-norm silu"]  # the parts that are modules of their own
    assert_same(plain, ours)
    assert len(epilogues()) == 6


def test_a_modules_own_hooks_do_not_stop_its_fusion(epilogues):
    ours, calls = fused(network()), []
    ours.register_forward_pre_hook(lambda *given: calls.append(given[::2]), with_kwargs=True)
    ours.register_forward_hook(lambda module, x, y: calls.append(module))
    infer(ours, torch.randn(SHAPE))
    assert calls == [(ours, {}), ours] and len(epilogues()) == 6


def test_a_hook_that_adds_another_for_this_call():
    def add_hook(module, inputs):
        module.register_forward_hook(lambda _, x, y: y + 1)

    plain = network()
    plain.register_forward_pre_hook(add_hook)
    assert_same(plain, fused(plain))


def test_arguments_are_guarded_by_value_and_type():
    def forward(self, x, options=None, *, gain=1):
        return self.conv(x).relu() * (options or {}).get("gain", 1), x.long() * gain

    plain = models.written(forward)
    ours, x = fused(plain), torch.randn(SHAPE)
    for named in ({}, {"gain": 1.0}, {"gain": 2}, {"options": {"gain": 3}}, {"options": {"gain": x}}):
        assert_close(infer(ours, x, **named), infer(plain, x, **named))


def test_identity_of_arguments():
    plain = models.written(lambda self, x, other: self.conv(x).relu() if x is other else self.conv(other))
    ours, x, other = fused(plain), torch.randn(SHAPE), torch.randn(SHAPE)
    for inputs in ((x, other), (x, x), (x, other)):
        assert_close(infer(ours, *inputs), infer(plain, *inputs))


def test_a_size_that_depends_on_values():
    plain = models.written(lambda self, x: self.conv(x).relu() * x[x > 0].shape[0] / 100)
    ours = fused(plain)
    for _ in range(3):
        assert_same(plain, ours)


def test_a_closure_is_followed():
    gain = 1.0
    plain = models.written(lambda self, x: self.conv(x).relu() * gain)
    ours = fused(plain)
    assert_same(plain, ours)
    gain = 2.0
    assert_same(plain, ours)


def test_a_type_that_is_read_from_a_parameter():
    plain = models.written(lambda self, x: self.conv(x.type_as(self.conv.weight)).relu())
    ours, x = fused(plain), torch.randn(SHAPE)
    with torch.autocast("cpu"):
        infer(ours, x)
        assert_close(infer(ours.double(), x), infer(plain.double(), x))


def test_the_default_type(monkeypatch):
    plain = models.written(lambda self, x: self.conv(x).relu() * (1 + (torch.ones(1).dtype is torch.float64)))
    assert_same(plain, ours := fused(plain))
    x = torch.randn(SHAPE)
    torch.set_default_dtype(torch.float64)
    try:
        assert_same(plain, ours, x)
    finally:
        torch.set_default_dtype(torch.float32)
