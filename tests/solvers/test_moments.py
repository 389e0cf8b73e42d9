"""A convolution writes the moments of its rounded result, and a norm takes them in place of its sums."""

import itertools
from dataclasses import replace
from random import Random

import numpy as np
import pytest

from solvers import Problem, registry
from solvers.reference import random_operands, reference_of
from solvers.reference.base import REFERENCES, exact_buffer
from tests.emulator import H100, needs_compiler
from tests.solvers.igemm.configs import hopper_config
from tests.solvers.runs import RUNNERS, device_and_run
from tuner.contract import check_solver
from tuner.contract.emulator.launch import Buffer, run_launch

pytestmark = needs_compiler
_POINTWISE, _WINDOW = "f1x1-p0x0-s1x1-d1x1-bias", "f3x3-p1x1-s1x1-d1x1-bias"
# The layer, its config, and whether the epilogue sums.
CASES = {
    "carried along": (f"bf16-NHWC-n5-c16-k72-g1-i19x21-{_POINTWISE}-batch", {"tile_n": 96}, True),
    "swapped, in turns": (
        f"fp16-NHWC-n3-c16-k136-g1-i32x32-{_WINDOW}-residual-image",
        {"swapped": 1, "tile_n": 128, "overlap": 2},
        True,
    ),
    "narrow, in pairs": (
        f"bf16-NHWC-n3-c16-k24-g1-i16x24-{_WINDOW}-image",
        {"tile_m": 128, "warpgroups": 2, "tile_n": 32, "sharing": 2},
        True,
    ),
    "changing channels": (f"fp16-NHWC-n2-c16-k320-g1-i9x25-{_POINTWISE}-batch", {"sharing": 1}, True),
    "tiles across images": (f"bf16-NHWC-n3-c16-k40-g1-i9x11-{_POINTWISE}-image", {}, False),
}


@pytest.mark.parametrize("runner", RUNNERS[1:])
@pytest.mark.parametrize("name", CASES)
def test_the_moments_are_of_the_rounded_result_at_a_mean_of_a_hundred_deviations(name, runner):
    (key, choices, sums_in_epilogue), (device, run) = CASES[name], device_and_run(runner)
    problem = Problem.parse(f"fwd-{key}moments")
    solver, config = hopper_config(problem, **{"tile_n": 64, "depth_bytes": 32} | choices)
    if not solver.is_applicable(problem, device):
        pytest.skip("needs a Hopper GPU")
    plan, operands = solver.plan(problem, replace(device, sm_count=2), config), random_operands(problem)
    assert sums_in_epilogue == all(kernel.name != "norm_passes" for kernel in plan.kernels)
    operands["bias"][::2] = 500
    found, again = (run(plan, problem, device, operands) for _ in range(2))
    y, axes = found["y"].astype(np.float64), (0, 2, 3, 4)[problem.moments == "image" :]
    means, deviations = y.mean(axes).ravel(), y.std(axes).ravel()
    assert (means / deviations).max() > 100 and found["moments"].tobytes() == again["moments"].tobytes()
    np.testing.assert_allclose(found["moments"], np.column_stack([means, deviations]), 3e-5, 1e-6)


def random_problems(operation):
    for seed in itertools.count():
        problem = REFERENCES[operation].random_problem(Random(seed), 2**13)
        if problem.direction == "fwd" and problem.dtype not in ("int8", "fp8"):
            problem = replace(problem, shift=False) if operation == "norm" else problem
            problem = replace(problem, moments=operation == "norm" or ("batch", "image")[seed % 2])
            yield from [problem] * bool(problem.moments)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("operation", ["conv", "norm"])
def test_every_solver_that_understands_them_keeps_its_contract(operation, runner):
    device, _ = device_and_run(runner)
    place, count = {"cpu": ({}, 20), "emulator": ({"emulate": device}, 2), "gpu": ({"gpu": 0}, 8)}[runner]
    problems = [*itertools.islice(random_problems(operation), count)]
    solvers = {solver for problem in problems for solver in registry.applicable(problem, device)}
    if runner == "gpu" and not solvers:
        pytest.skip("needs a Hopper GPU")
    (solver,) = solvers
    accepted = [problem for problem in problems if solver.is_applicable(problem, device)]
    check_solver(solver, problems=accepted, configs_per_problem=1, **place)


@pytest.mark.parametrize("operation", ["conv", "norm"])
def test_the_reference_kernels_agree_with_the_reference_on_arrays(operation):
    for problem in itertools.islice(random_problems(operation), 6):
        operands, reference = random_operands(problem), reference_of(problem)
        assert Problem.from_key(problem.key) == problem != problem.plainer_problems()[0]
        plan = reference.gpu_plan()
        sizes_bytes = {exact_buffer(name): 4 * problem.elements(name) for name in problem.written}
        sizes_bytes |= {name: array.nbytes for name, array in operands.items()}
        sizes_bytes["workspace"] = plan.workspace_bytes or 16
        buffers = {name: Buffer(name, size, 16, name not in operands) for name, size in sizes_bytes.items()}
        for name, array in operands.items():
            buffers[name].bytes[:] = array.ravel("K").view(np.uint8)
        for launch in plan.steps:
            run_launch(launch, buffers, H100, 0, problem.scalars)
        for name, exact in reference.exact(operands).items():
            strides = [4 * step for step in problem.strides(name)]
            found = np.ndarray(exact.shape, np.float32, buffers[exact_buffer(name)].bytes, strides=strides)
            np.testing.assert_allclose(found, exact, 1e-5, 1e-5, err_msg=f"{name} of {problem}")
