"""Quantise a residual block to fp8 and to int8, tune it, and print its error and its time beside bf16.

The block is relu(conv(relu(conv(x))) + x), with 3x3 filters. Its input, its output and the activation
between its layers all stay in 8 bits. It runs on a GPU if there is one.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import tuner

LARGEST = {torch.float8_e4m3fn: 448, torch.int8: 127}


class Layer(NamedTuple):
    w: Tensor
    bias: Tensor
    scale: Tensor | None = None


def block(x: Tensor, first: Layer, second: Layer) -> Tensor:
    shared = {"padding": 1, "activation": "relu", "out_dtype": x.dtype}
    hidden = tuner.conv_forward(x, first.w, scale=first.scale, bias=first.bias, **shared)
    return tuner.conv_forward(hidden, second.w, scale=second.scale, bias=second.bias, residual=x, **shared)


def quantise(values: Tensor, step: Tensor, dtype: torch.dtype) -> Tensor:
    """The 8-bit numbers that stand for `values` once they are multiplied by `step`."""
    steps = (values / step).clamp(-LARGEST[dtype], LARGEST[dtype])
    return (steps if dtype.is_floating_point else steps.round()).to(dtype)


def quantise_layer(layer: Layer, input_step: Tensor, output_step: Tensor, dtype: torch.dtype) -> Layer:
    """Each filter gets a step of its own. ReLU lets the output's step move in front of it."""
    weight_steps = layer.w.abs().amax(dim=(1, 2, 3)) / LARGEST[dtype]
    w = quantise(layer.w, weight_steps.view(-1, 1, 1, 1), dtype)
    return Layer(w, layer.bias / output_step, scale=input_step * weight_steps / output_step)


def random_layer(channels: int) -> Layer:
    """Filters differ in size, as trained ones do."""
    w = torch.randn(channels, channels, 3, 3) * (0.2 + torch.rand(channels, 1, 1, 1)) / (3 * channels**0.5)
    return Layer(w.contiguous(memory_format=torch.channels_last), torch.randn(channels) / 10)


def report(name: str, run: Callable[[], Tensor], step: Tensor | float, exact: Tensor) -> None:
    error = (run().float() * step - exact).norm() / exact.norm()
    time_us = 1e6 * Timer("run()", globals={"run": run}).blocked_autorange().median
    print(f"{name:14} error {error:.2%}  {time_us:8.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--channels", type=int, default=256)
    parser.add_argument("--size", type=int, default=256, help="the image's height and width")
    parser.add_argument("--find-mode", default="search", help="'fast' skips the tuning")
    arguments = parser.parse_args()
    tuner.configure(
        find_mode=arguments.find_mode
    )  # "search" tunes a layer in its first call, and stores that
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.allow_tf32 = False
    torch.manual_seed(0)
    first, second = random_layer(arguments.channels), random_layer(arguments.channels)
    x = torch.randn(1, arguments.channels, arguments.size, arguments.size).relu()
    x = x.contiguous(memory_format=torch.channels_last)

    # Calibration: one pass in fp32 shows how large the activations get.
    hidden = torch.conv2d(x, first.w, first.bias, padding=1).relu()
    exact = (torch.conv2d(hidden, second.w, second.bias, padding=1) + x).relu()

    halves = x.bfloat16(), *(Layer(each.w.bfloat16(), each.bias.bfloat16()) for each in (first, second))
    report("bfloat16", partial(block, *halves), 1.0, exact)
    for dtype, largest in LARGEST.items():
        # The residual is added as it is, so the block's input and output share a step.
        step, hidden_step = max(x.max(), exact.max()) / largest, hidden.max() / largest
        layers = (
            quantise_layer(first, step, hidden_step, dtype),
            quantise_layer(second, hidden_step, step, dtype),
        )
        report(
            str(dtype).removeprefix("torch."), partial(block, quantise(x, step, dtype), *layers), step, exact
        )


if __name__ == "__main__":
    main()
