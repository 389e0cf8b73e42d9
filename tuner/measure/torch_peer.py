"""Times PyTorch's own kernels as candidates are timed. It runs in the worker."""

import contextlib
import math
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch

from solvers.problem import Problem, output_size
from tuner.measure.cpu import elapsed_us
from tuner.measure.rig import set_count

_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_ROUNDS = 5
_LEAST_CALLS = 8


def _operands(problem: Problem, device: str) -> dict[str, torch.Tensor]:
    """The backward pass wants all of x, w and y, though it only looks at the result's shape."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if problem.channels_last else {}
    tensors = {}
    for name in {*problem.inputs, problem.result}:
        shape = problem.shape(name)[:2] + problem.shape(name)[2:][-problem.rank :]
        layout = formats.get(len(shape), torch.contiguous_format)
        tensor = torch.empty(shape, dtype=_DTYPES[problem.dtype], device=device, memory_format=layout)
        tensors[name] = tensor.uniform_(-1, 1)
    return tensors


def _call(problem: Problem, tensors: dict[str, torch.Tensor]) -> torch.Tensor:
    """What eager PyTorch runs, with the epilogue as separate operations."""
    x, w, y, bias = tensors["x"], tensors["w"], tensors["y"], tensors.get("bias")
    axes = (list(sizes[-problem.rank :]) for sizes in (problem.stride, problem.pad, problem.dilation))
    geometry = (*axes, False, [0] * problem.rank, problem.groups)
    if problem.direction == "fwd":
        result = torch.ops.aten.convolution(x, w, bias, *geometry)
        if problem.residual:
            result.add_(tensors["residual"])
        return getattr(torch.nn.functional, problem.activation)(result) if problem.activation else result
    wanted = [problem.result == "x", problem.result == "w", False]
    result = torch.ops.aten.convolution_backward(y, x, w, None, *geometry, wanted)[wanted.index(True)]
    return result if bias is None else result.add_(bias.view(-1, *[1] * problem.rank))


def _graph_us(calls: Sequence[Callable[[], torch.Tensor]]) -> float:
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
    symmetric = map(output_size, problem.input, problem.filter, problem.pad, problem.stride, problem.dilation)
    if problem.dtype not in _DTYPES or problem.output != tuple(symmetric):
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
    repeats = math.ceil((_LEAST_CALLS if count > 1 else 2) / count)
    with torch.cuda.device(ordinal), contextlib.ExitStack() as afterwards:
        afterwards.callback(torch.cuda.empty_cache)
        return _graph_us(
            [partial(_call, problem, _operands(problem, "cuda")) for _ in range(count)] * repeats
        )
