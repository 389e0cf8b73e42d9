"""The portable loop's persistent blocks, which load their next tile while they store the last."""

from dataclasses import replace

import pytest

from solvers.cuda.driver import probe_device
from solvers.igemm.solver import FAMILIES
from solvers.problem import Problem
from solvers.registry import select
from tests.contract.targets import A100
from tests.emulator import check, needs_compiler
from tuner.contract.cases import Case
from tuner.tuning.measure import measure

ONE_SM = replace(A100, sm_count=1)
LAYERS = {
    "fewer steps than stages": "fwd-fp16-NHWC-n2-c32-k72-g1-i24x25-f1x1-p0x0-s1x1-d1x1",
    "a whole epilogue": "fwd-bf16-NHWC-n2-c40-k136-g1-i17x19-f3x3-p1x1-s1x1-d1x1-bias-residual-scale-relu",
    "phases, some without taps": "bwd-data-fp16-NCHW-n2-c24-k40-g1-i25x26-f2x2-p0x0-s3x3-d1x1-bias",
    "the filter's gradient": "bwd-weights-fp16-NHWC-n2-c136-k72-g1-i9x9-f3x3-p1x1-s1x1-d1x1",
    "exact fp32": "fwd-fp32-NHWC-n2-c24-k40-g1-i24x25-f1x1-p0x0-s1x1-d1x1",
}


def several_tiles_to_a_block(problem, device, lookahead):
    (solver,) = select(f"={FAMILIES[problem.direction]}")
    grids = (
        (config, solver.tiling(problem, device, config).grid)
        for config in solver.candidates(problem, device)
        if config["persistent"] and config["lookahead"] == lookahead
    )
    return Case(problem, solver, next(config for config, grid in grids if grid.tiles > 2 * grid.slots))


@needs_compiler
@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("name", LAYERS)
def test_in_the_emulator(name, lookahead):
    problem, solver, config = several_tiles_to_a_block(Problem.parse(LAYERS[name]), ONE_SM, lookahead)
    check(solver, problem, ONE_SM, config)


@pytest.mark.gpu
@pytest.mark.parametrize("lookahead", [0, 1])
@pytest.mark.parametrize("name", LAYERS)
def test_on_a_gpu(name, lookahead):
    device, problem = probe_device(0), Problem.parse(LAYERS[name])
    larger = "k" if problem.direction == "bwd-weights" else "n"  # whichever gives more tiles
    problem = replace(problem, **{larger: getattr(problem, larger) * device.sm_count})
    (trial,) = measure([several_tiles_to_a_block(problem, device, lookahead)], 0, timed=False)
    assert trial.outcome == "ok"
