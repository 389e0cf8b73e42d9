"""The portable loop's offsets, which have 32 bits unless an operand needs more."""

from dataclasses import replace

import pytest

from solvers.cuda.driver import probe_device
from solvers.igemm import mma
from solvers.igemm.solver import FAMILIES
from solvers.problem import Problem
from solvers.registry import all_solvers
from tests.contract.targets import A100
from tests.emulator import check, needs_compiler
from tuner.contract.cases import Case
from tuner.tuning.measure import measure

# An image of the operand that is read has 2^26 elements.
LAYERS = {
    "gathered x": "fwd-fp16-NHWC-n1-c64-k8-g1-i1024x1024-f3x3-p1x1-s8x8-d1x1",
    "planes of dy": "bwd-data-fp16-NCHW-n1-c1-k64-g1-i1024x1024-f1x1-p0x0-s1x1-d1x1",
    "x with skipped pixels": "bwd-weights-fp16-NHWC-n1-c64-k8-g1-i1024x1024-f1x1-p0x0-s8x8-d1x1",
}


def portable_case(problem, device):
    solver = all_solvers()[FAMILIES[problem.direction]]
    return Case(problem, solver, solver.default_config(problem, device))


def has_wide_offsets(case, device):
    kernels = case.solver.plan(case.problem, device, case.config).kernels
    (loop,) = (kernel for kernel in kernels if kernel.name == "igemm_mma")
    return dict(loop.constants)["CFG_WIDE_OFFSETS"]


@pytest.mark.parametrize("name", LAYERS)
def test_they_widen_past_2_to_the_32_elements(name):
    cases = (portable_case(replace(Problem.parse(LAYERS[name]), n=n), A100) for n in (64, 65))
    assert [has_wide_offsets(case, A100) for case in cases] == [False, True]


@needs_compiler
@pytest.mark.parametrize("name", LAYERS)
def test_wide_ones_in_the_emulator(name, monkeypatch):
    monkeypatch.setattr(mma, "MAX_NARROW_SPAN", 0)
    case = portable_case(Problem.parse(LAYERS[name].replace("1024", "16").replace("n1", "n2")), A100)
    assert has_wide_offsets(case, A100)
    check(case.solver, case.problem, A100, case.config)


@pytest.mark.gpu
@pytest.mark.parametrize("name", LAYERS)
def test_on_a_gpu_at_both_sides_of_the_limit(name):
    cases = [portable_case(replace(Problem.parse(LAYERS[name]), n=n), probe_device(0)) for n in (64, 65)]
    outcomes = [trial.outcome for trial in measure(cases, 0, timed=False)]
    if "out-of-memory" in outcomes:
        pytest.skip("needs 10 GB on the GPU")
    assert outcomes == ["ok", "ok"]
