"""A layer's kernels serve all of its sizes."""

import pytest

from solvers.cuda.compiler import compile_kernel
from solvers.device import NAMED_DEVICES
from solvers.problem import Problem
from solvers.registry import applicable
from tests.emulator import H100, check, needs_compiler

LENGTHS = (40, 44, 46, 47)  # which allow vectors of 8, 4, 2 and 1
WINDOW = "NCHW-n1-c24-k24-g1-i1x{}-f1x3-p0x1-s1x1-d1x1"
LAYERS = {
    "fused": (f"fwd-fp16-{WINDOW}-bias-residual-relu", {}, "igemm_pack"),
    "split": (f"fwd-fp32-{WINDOW}-bias", {"split_fill_percent": 300, "depth_bytes": 32}, "igemm_reduce"),
    "interleaved": (
        "bwd-data-bf16-NCHW-n1-c24-k24-g1-i1x{}-f1x3-p0x1-s1x2-d1x1-bias",
        {"interleave": 1},
        "igemm_interleave",
    ),
}


def solvers_for(problem, device):
    return [solver for solver in applicable(problem, device) if solver.name.startswith("igemm")]


@needs_compiler
@pytest.mark.parametrize("layer", LAYERS)
def test_every_length_is_right_on_the_same_kernels(layer):
    key, choices, pass_name = LAYERS[layer]
    problems = [Problem.parse(key.format(length)) for length in LENGTHS]
    for solver in solvers_for(problems[0], H100):
        config = {**solver.default_config(problems[0], H100), "split_fill_percent": 0, **choices}
        (kernels,) = {solver.plan(problem, H100, config).kernels for problem in problems}
        assert pass_name in [kernel.name for kernel in kernels]
        for problem in problems:
            check(solver, problem, H100, config)


def test_the_code_for_every_width_leaves_the_accumulators_in_registers():
    pytest.importorskip("cuda.bindings.nvrtc")
    problem = Problem.parse("fwd-fp16-NCHW-n8-c64-k128-g1-i28x28-f3x3-p1x1-s1x1-d1x1")
    device = NAMED_DEVICES["h100"]
    for solver in solvers_for(problem, device):
        first = {name: values[0] for name, values in solver.parameters.items()}
        config = first | {"tile_m": 256, "tile_n": 128, "warpgroups": 2, "depth_bytes": 128}
        _, kernel = solver.plan(problem, device, config).kernels
        _, log = compile_kernel(kernel, device.architecture, "-Xptxas=-v")
        assert " 0 bytes stack frame" in log


def test_a_short_input_can_do_without_the_kernels_of_split_k():
    device, key = NAMED_DEVICES["h100"], "fwd-fp16-NHWC-n1-c128-k128-g1-i1x{}-f1x3-p0x1-s1x1-d1x1"
    long, short = Problem.parse(key.format(40000)), Problem.parse(key.format(400))
    for solver in solvers_for(long, device):
        config = {**solver.default_config(long, device), "split_fill_percent": 100}
        kernels = solver.plan(long, device, config).kernels
        assert solver.plan(short, device, config).kernels != kernels
        assert solver.plan_for_any_size(short, device, config).kernels == kernels
