"""What a solver promises without running anything, also at sizes that are too large to run here."""

import itertools
import math
import pickle

import pytest

from solvers import Launch
from solvers.cuda.compiler import compile_kernel
from solvers.cuda.params import pack_params
from solvers.device import CPU, NAMED_DEVICES
from tests.contract.covering import covering_cases
from tests.contract.reported import HUGE, REPORTED
from tests.contract.targets import GPUS, targets, untargeted
from tuner.contract.cases import applicable_problems, sampled_cases
from tuner.contract.emulator.tensor_maps import broken_rules

FULL_SIZE_DEVICES = [NAMED_DEVICES[name] for name in ("h100", "rtx4090")]


def test_the_random_problems_reach_every_solver():
    assert not untargeted()


@pytest.mark.parametrize(("solver", "device"), targets(CPU, *FULL_SIZE_DEVICES))
def test_configs_are_valid_and_their_plans_can_be_launched(solver, device):
    solver = pickle.loads(pickle.dumps(solver))  # as a worker gets it
    large = itertools.islice(applicable_problems(solver, device, max_elements=2**26), 10)
    for problem in (*large, *REPORTED, *HUGE):
        if not (applicability := solver.is_applicable(problem, device)):
            assert applicability.reason
            continue
        for case in sampled_cases(solver, problem, device, 6):
            assert solver.accepts(problem, device, case.config), str(case)
            assert 0 < solver.cost_us(problem, device, case.config) < math.inf, str(case)
            for step in solver.plan(problem, device, case.config).steps:
                if isinstance(step, Launch):
                    assert min(step.grid) > 0 and step.grid[0] < 2**31 and max(step.grid[1:]) < 2**16, str(
                        case
                    )
                    assert step.shared_bytes <= device.shared_bytes, str(case)
                    packed = pack_params(step, problem.scalars)  # it raises if a value overflows
                    for _, tensor_map in packed.tensor_maps:
                        assert not broken_rules(tensor_map, tensor_map.pointer.offset_bytes), str(case)


@pytest.mark.parametrize(("solver", "device"), targets(*GPUS, NAMED_DEVICES["t4"]))
def test_nvrtc_compiles_each_kernel_family(solver, device):
    pytest.importorskip("cuda.bindings.nvrtc")
    cases = covering_cases(solver, device, 3, problems=25)
    for kernel in {
        kernel for case in cases for kernel in solver.plan(case.problem, device, case.config).kernels
    }:
        cubin, log = compile_kernel(kernel, device.architecture)
        assert kernel.name.encode() in cubin, log
