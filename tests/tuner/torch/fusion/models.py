"""Small models that are written in the ways that real ones are."""

import copy
import functools
import math
import types

import torch
from torch import nn
from torch.nn import functional as F

import tuner

SHAPE = (2, 4, 6, 6)
SETTINGS = {"gain": 1.0}


class FrozenNorm(nn.Module):
    def __init__(self, channels):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(channels))
        self.eps = 1e-5

    def forward(self, x):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = self.bias - self.running_mean * scale
        return x * scale.to(x.dtype).view(1, -1, 1, 1) + shift.to(x.dtype).view(1, -1, 1, 1)


class NormAndActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.drop, self.act = nn.Dropout(0.5), nn.SiLU(inplace=True)

    def forward(self, x):
        return self.act(self.drop(super().forward(x)))


class SameConvolution(nn.Conv2d):
    def forward(self, x):
        extra = [
            max((math.ceil(size / stride) - 1) * stride + taps - size, 0)
            for size, stride, taps in zip(x.size()[-2:], self.stride, self.kernel_size, strict=True)
        ]
        x = F.pad(x, [width for each in reversed(extra) for width in (each // 2, each - each // 2)])
        return F.conv2d(x, self.weight, self.bias, self.stride)


class Block(nn.Module):
    gain = 1.0

    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.Conv2d(4, 8, 1)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(4), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8, affine=False))
        self.config, self.gains = types.SimpleNamespace(adds=True, gains={"all": 1.0}), [1.0]
        self.finish = functools.partial(torch.add, other=0.0)

    @property
    def total_gain(self):
        return self.gain * self.config.gains["all"] * math.prod(self.gains) * getattr(self, "extra", 1)

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        if self.config.adds:
            out += self.shortcut(x)
        return self.finish(self.relu(out) * self.total_gain * SETTINGS["gain"])


def network():
    return with_statistics(
        nn.Sequential(
            Block(),
            *(nn.ConvTranspose2d(8, 4, 2, 2, groups=2), nn.BatchNorm2d(4), nn.LeakyReLU(0.2)),
            *(SameConvolution(4, 6, 3, 2), NormAndActivation(6)),
            *(nn.Conv2d(6, 3, 1, bias=False), FrozenNorm(3), nn.GELU("tanh")),
        )
    )


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm | FrozenNorm):
            for tensor in (module.running_mean, module.running_var, module.weight, module.bias):
                if tensor is not None:
                    tensor.detach().uniform_(0.5, 1.5)
    return model.eval()


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.unpadded, self.seen, self.count = nn.Conv2d(4, 4, 3), [], 0
        self.register_buffer("channel", torch.rand(4, 1, 1) + 0.5)


def written(forward):
    return with_statistics(type("Model", (Written,), {"forward": forward})())


def fused(model):
    return tuner.torch.convert(copy.deepcopy(model), fuse=True, force=True)


def is_fused(model):
    return any(each._compiled_call_impl is not None for each in model.modules())


def infer(model, *inputs, **named):
    with torch.no_grad():
        return model(*inputs, **named)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def assert_same(plain, ours, x=None):
    x = torch.randn(SHAPE) if x is None else x
    assert_close(infer(ours, x.clone()), infer(plain, x.clone()))
