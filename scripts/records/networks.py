"""The networks, and the ways of running them, that the shipped records and the model benchmark cover."""

import argparse
import copy
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import nn

import tuner

NETWORKS = ("resnet50", "resnext101_64x4d", "mobilenet_v2")
LAYOUTS = {"NCHW": torch.contiguous_format, "NHWC": torch.channels_last}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGE_SIZE = 224


class Mode(NamedTuple):
    training: bool
    batch: int


MODES = {"inference-1": Mode(False, 1), "inference-64": Mode(False, 64), "training-64": Mode(True, 64)}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--networks", nargs="*", default=NETWORKS, help="torchvision's names")
    parser.add_argument("--modes", nargs="+", default=list(MODES), choices=MODES)
    parser.add_argument("--layouts", nargs="+", default=list(LAYOUTS), choices=LAYOUTS)


def untrained(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


def images(batch: int) -> torch.Tensor:
    """Random, and exact in fp16."""
    return torch.randn(batch, 3, IMAGE_SIZE, IMAGE_SIZE, device=DEVICE).half().float()


def build(name: str) -> nn.Module:
    """In fp32, without dropout. Its running statistics fit its random weights, or fp16 would overflow."""
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = untrained(name)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(images(8))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.1  # None would read the count of batches on the host, which no graph can
    return model.half().float()


def _found(model: nn.Module, mode: Mode, layout: str, dtype: torch.dtype, fuse: bool) -> list[tuner.Problem]:
    model = copy.deepcopy(model).train(mode.training).to(dtype, memory_format=LAYOUTS[layout])
    with torch.set_grad_enabled(mode.training):
        x = images(mode.batch).to(dtype, memory_format=LAYOUTS[layout])
        return list(tuner.torch.problems(model, x, fuse=fuse))


def problems(name: str, arguments: argparse.Namespace) -> Iterator[tuner.Problem]:
    """Fused in fp16, and the convolutions as an unchanged program runs them: in fp32, with TF32."""
    model = build(name)
    for mode in map(MODES.__getitem__, arguments.modes):
        for layout in arguments.layouts:
            yield from _found(model, mode, layout, torch.float16, fuse=True)
            plain = _found(model, mode, layout, torch.float32, fuse=False)
            yield from (problem for problem in plain if problem.operation == "conv")
