"""Times PyTorch's own kernels as candidates are timed. It runs in the worker."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from solvers.dtypes import TYPES
from solvers.problem import Problem
from tuner.tuning.measure.cpu import elapsed_us
from tuner.tuning.measure.rig import set_count

_ROUNDS = 5
_MIN_CALLS = 8


def _operands(problem: Problem, device: str) -> dict[str, torch.Tensor]:
    """The backward pass wants all of x, w and y, though it only looks at the result's shape."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if problem.channels_last else {}
    tensors, dtype = {}, getattr(torch, TYPES[problem.dtype].library_name)
    for name in {*problem.inputs, problem.result}:
        shape = problem.shape(name)[:2] + problem.shape(name)[2:][-problem.rank :]
        layout = formats.get(len(shape), torch.contiguous_format)
        tensor = torch.empty(shape, dtype=dtype, device=device, memory_format=layout)
        tensors[name] = tensor.uniform_(-1, 1)
    return tensors


def _call(problem: Problem, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """What eager PyTorch runs, with the epilogue as separate operations."""
    x, w, y, bias = tensors["x"], tensors["w"], tensors["y"], tensors.get("bias")
    axes = (list(sizes[-problem.rank :]) for sizes in (problem.stride, problem.pad, problem.dilation))
    geometry = (*axes, False, [0] * problem.rank, problem.groups)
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
    if problem.residual:
        result.add_(tensors["residual"])
    if problem.activation == "gelu_tanh":
        return torch.nn.functional.gelu(result, approximate="tanh")
    return getattr(torch.nn.functional, problem.activation)(result) if problem.activation else result


def graph_us(calls: Sequence[Callable[[], torch.Tensor]]) -> float:
    calls[-1]()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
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
    if problem.is_quantised or problem.is_padded_unevenly:
        return None
    if ordinal is None:
        call = partial(_call, problem, _operands(problem, "cpu"))
        return statistics.median(elapsed_us(call) for _ in range(_ROUNDS))
    if not torch.cuda.is_available():
        return None
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = problem.tf32
    torch.backends.cudnn.deterministic = problem.deterministic
    count = set_count(problem)
    repeats = math.ceil((_MIN_CALLS if count > 1 else 2) / count)
    with torch.cuda.device(ordinal), contextlib.ExitStack() as afterwards:
        afterwards.callback(torch.cuda.empty_cache)
        return graph_us([partial(_call, problem, _operands(problem, "cuda")) for _ in range(count)] * repeats)
