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


def in_fp16(model: nn.Module, x: torch.Tensor, mode: Mode, layout: str) -> tuple[nn.Module, torch.Tensor]:
    model = copy.deepcopy(model).train(mode.training).half().to(memory_format=LAYOUTS[layout])
    return model, x.half().contiguous(memory_format=LAYOUTS[layout])


def problems(name: str, arguments: argparse.Namespace) -> Iterator[tuner.Problem]:
    model = build(name)
    for mode in map(MODES.__getitem__, arguments.modes):
        for layout in arguments.layouts:
            with torch.set_grad_enabled(mode.training):
                found = tuner.torch.problems(*in_fp16(model, images(mode.batch), mode, layout), fuse=True)
            yield from found
