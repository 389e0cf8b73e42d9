"""Time cuDNN's fp8 convolution on the layers of quantised.py, with its heuristic's first choice.

PyTorch does not offer it, so this needs the package nvidia-cudnn-frontend. Calls are timed as PyTorch's are.
"""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import cudnn
import torch

from scripts.benchmarks.quantised import SUITES, quantised, wide_layers
from solvers import Problem
from tuner.tuning.measure.rig import set_count
from tuner.tuning.measure.torch_peer import graph_us

LEAST_CALLS = 8


def operands(problem: Problem) -> list[torch.Tensor]:
    """x, w, the scale and y."""
    layout = torch.channels_last if problem.rank == 2 else torch.channels_last_3d

    def uniform(name: str) -> torch.Tensor:
        shape = problem.shape(name)[:2] + problem.shape(name)[-problem.rank :]
        return torch.empty(shape, device="cuda", memory_format=layout).uniform_(-1, 1).to(torch.float8_e4m3fn)

    scale = torch.rand(1, *[1] * problem.rank, problem.k, device="cuda").movedim(-1, 1)
    return [uniform("x"), uniform("w"), scale, uniform("y")]


def convolution(problem: Problem, handle: int) -> Callable[[list[torch.Tensor]], torch.Tensor]:
    fp32 = cudnn.data_type.FLOAT
    graph = cudnn.pygraph(intermediate_data_type=fp32, compute_data_type=fp32, handle=handle)
    *inputs, result = operands(problem)
    x, w, scale = (graph.tensor(list(each.shape), list(each.stride()), each.dtype) for each in inputs)
    pad, stride, dilation = (
        list(each[-problem.rank :]) for each in (problem.pad, problem.stride, problem.dilation)
    )
    y = graph.mul(graph.conv_fprop(image=x, weight=w, padding=pad, stride=stride, dilation=dilation), scale)
    y.set_output(True).set_dim(list(result.shape)).set_stride(list(result.stride())).set_data_type(
        result.dtype
    )
    graph.build([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
    workspace = torch.empty(graph.get_workspace_size() + 1, dtype=torch.uint8, device="cuda")

    def call(tensors: list[torch.Tensor]) -> torch.Tensor:
        cudnn.set_stream(handle=handle, stream=torch.cuda.current_stream().cuda_stream)
        graph.execute(dict(zip((x, w, scale, y), tensors, strict=True)), workspace, handle=handle)
        return tensors[-1]

    return call


def main() -> None:
    torch.cuda.init()
    handle = cudnn.create_handle()
    print(f"cuDNN {cudnn.backend_version()}, front end {cudnn.__version__}")
    for problem in (quantised(layer, "fp8") for layer in wide_layers(SUITES)):
        try:
            call = convolution(problem, handle)
        except cudnn.cudnnGraphNotSupportedError as error:
            print(f"{problem} is not supported: {error!s:.200}", flush=True)
            continue
        calls = [partial(call, operands(problem)) for _ in range(set_count(problem))]
        print(
            f"{problem} {graph_us(calls * -(-LEAST_CALLS // len(calls)), torch.cuda.Stream()):.1f} us",
            flush=True,
        )


if __name__ == "__main__":
    main()
