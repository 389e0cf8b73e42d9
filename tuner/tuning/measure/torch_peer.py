"""Times PyTorch's own kernels as candidates are timed. It runs in the worker."""

import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from solvers.commands.layers import total_padding
from solvers.dtypes import TYPES
from solvers.ops.conv import Conv
from solvers.ops.norm import Norm
from solvers.problem import Problem
from tuner.tuning.measure.cpu import elapsed_us
from tuner.tuning.measure.rig import set_count

_ROUNDS = 5
_MIN_CALLS = 8
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}

Call = Callable[[], Any]


def _dtype(name: str) -> torch.dtype:
    return getattr(torch, TYPES[name].library_name)


def _tensor(problem: Conv | Norm, name: str, shape: Sequence[int], device: str) -> torch.Tensor:
    layout = _CHANNELS_LAST.get(len(shape) * problem.channels_last, torch.contiguous_format)
    dtype = _dtype(problem.operand_dtype(name))
    return torch.empty(shape, dtype=dtype, device=device, memory_format=layout).uniform_(-1, 1)


def _activated(values: torch.Tensor, activation: str | None) -> torch.Tensor:
    if activation == "gelu_tanh":
        return functional.gelu(values, approximate="tanh")
    return getattr(functional, activation)(values) if activation else values


def _convolve(problem: Conv, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """What eager PyTorch runs, with uneven padding and the epilogue as separate operations."""
    x, w, y, bias, pad = tensors["x"], tensors["w"], tensors["y"], tensors.get("bias"), problem.pad
    if problem.is_padded_unevenly:
        window = problem.filter, problem.stride, problem.dilation
        totals = [*map(total_padding, problem.input, problem.output, *window)]
        ends = [end for axis in (2, 1, 0)[: problem.rank] for end in (pad[axis], totals[axis] - pad[axis])]
        x, pad = functional.pad(x, ends), (0, 0, 0)
    steps = (list(sizes[-problem.rank :]) for sizes in (problem.stride, pad, problem.dilation))
    geometry = (*steps, False, [0] * problem.rank, problem.groups)
    per_channel = (-1, *[1] * problem.rank)
    if problem.direction == "fwd":
        result = torch.ops.aten.convolution(x, w, None if problem.scale else bias, *geometry)
    else:
        wanted = [problem.result == "x", problem.result == "w", False]
        result = torch.ops.aten.convolution_backward(y, x, w, None, *geometry, wanted)[wanted.index(True)]
    if problem.scale:  # one pass, as a batch norm is
        scale = tensors["scale"].view(per_channel)
        result = result * scale if bias is None else torch.addcmul(bias.view(per_channel), result, scale)
    elif bias is not None and problem.direction != "fwd":
        result.add_(bias.view(per_channel))
    if problem.late_residual:
        return _activated(result, problem.activation).add_(tensors["residual"])
    if problem.residual:
        result.add_(tensors["residual"])
    return (
        result.mul_(problem.scalars["gain"]) if problem.late_scale else _activated(result, problem.activation)
    )


def _conv_call(problem: Conv, device: str) -> Call:
    """The backward pass wants all of x, w and y, though it only looks at the result's shape."""
    tensors = {}
    for name in problem.operands:
        shape = problem.shape(name)
        tensors[name] = _tensor(problem, name, shape[:2] + shape[2:][-problem.rank :], device)
    return partial(_convolve, problem, tensors)


def _norm_call(problem: Norm, device: str) -> Call:
    """From above the dispatcher and through autograd, so that PyTorch chooses between cuDNN and its own."""
    is_backward = problem.direction == "bwd"
    height = next(rows for rows in range(math.isqrt(problem.pixels), 0, -1) if problem.pixels % rows == 0)
    image = (problem.n, problem.c, *(height, problem.pixels // height) * (problem.pixels > 1))

    def operand(name: str, is_present: bool, is_differentiated: bool = False) -> Any:
        shape = image if len(problem.shape(name)) > 1 else problem.shape(name)
        return _tensor(problem, name, shape, device).requires_grad_(is_differentiated) if is_present else None

    if problem.kind == "bias":
        return partial(torch.sum, operand("dy", True), [0, *range(2, len(image))])
    x, residual = operand("x", True, is_backward), operand("residual", problem.residual, is_backward)
    # A backward problem leaves out the parameters that it does not read, but its layer has them.
    has_weight = problem.weight or problem.parameter_gradients
    has_bias = problem.bias or (is_backward and has_weight)
    weight = operand("weight", has_weight, problem.parameter_gradients)
    bias = operand("bias", has_bias, problem.parameter_gradients)
    mean, variance = operand("running_mean", problem.running), operand("running_variance", problem.running)
    if problem.running:
        variance.abs_()

    def forward() -> torch.Tensor:
        if problem.kind == "batch":
            y = torch.batch_norm(x, weight, bias, mean, variance, problem.training, 0.1, 1e-5, True)
        elif problem.kind == "pixel":  # models write this one out, with a pass for each step
            per_channel = (-1, *[1] * (x.ndim - 2))
            y = functional.normalize(x, dim=1) * math.sqrt(problem.c)
            y = y * weight.view(per_channel) if has_weight else y
            y = y + bias.view(per_channel) if has_bias else y
        else:  # beside fp32 parameters, autocast runs it in fp32
            cast = x.to(_dtype(problem.parameter_dtype)) if has_weight or has_bias else x
            y = torch.group_norm(cast, problem.groups, weight, bias)
        y = y.to(_dtype(problem.result_dtype))
        return _activated(y + residual if problem.residual else y, problem.activation)

    if not is_backward:
        return forward
    leaves = [leaf for leaf in (x, weight, bias, residual) if leaf is not None and leaf.requires_grad]
    return partial(torch.autograd.grad, forward(), leaves, operand("dy", True), retain_graph=True)


_CALLS: dict[str, Callable[[Any, str], Call]] = {"conv": _conv_call, "norm": _norm_call}


def graph_us(calls: Sequence[Call], stream: torch.cuda.Stream) -> float:
    calls[-1]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            results = [call() for call in calls]  # kept, so that each call writes to memory of its own
        finally:
            graph.capture_end()
    samples = []
    for _ in range(_ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(1e3 * start.elapsed_time(end) / len(results))
    return statistics.median(samples)


def time_torch_here(problem: Problem, ordinal: int | None) -> float | None:
    """For a problem that `pytorch_runs`. None if this build of PyTorch cannot use the GPU."""
    make_call = _CALLS[problem.operation]
    if ordinal is None:
        call = make_call(problem, "cpu")
        return statistics.median(elapsed_us(call) for _ in range(_ROUNDS))
    if not (torch.version.cuda and torch.cuda.is_available()):
        return None
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = isinstance(problem, Conv) and problem.tf32
    torch.backends.cudnn.deterministic = problem.deterministic
    count = set_count(problem)
    repeats = math.ceil((_MIN_CALLS if count > 1 else 2) / count)
    # A backward pass runs in the stream of its forward pass, so that must be the stream that is captured.
    with torch.cuda.device(ordinal), torch.cuda.stream(stream := torch.cuda.Stream(ordinal)):
        try:
            return graph_us([make_call(problem, "cuda") for _ in range(count)] * repeats, stream)
        finally:
            torch.cuda.empty_cache()
