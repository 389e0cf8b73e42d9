"""The contract on a real GPU. scripts/checks/validate_gpu.py does the same at length."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from solvers import Problem, registry
from solvers.buffers import BUFFERS
from solvers.cuda.driver import probe_device
from solvers.reference import compare, convolve, dense_array, random_operands
from tests.contract.paths import PATHS, path_cases
from tests.contract.test_results import EDGES
from tuner import settings
from tuner.contract import check_solver
from tuner.contract.cases import applicable_problems
from tuner.tuning.measure import measure

pytestmark = pytest.mark.gpu

CHAIN_LENGTH = 4
# x and y have one shape in each of these, so that a call can read the last one's result.
CHAINABLE = [
    "fwd-fp16-NHWC-n8-c64-k64-g1-i28x28-f3x3-p1x1-s1x1-d1x1",
    "bwd-data-fp16-NCHW-n8-c64-k64-g1-i28x28-f3x3-p1x1-s1x1-d1x1",
    "fwd-bf16-NHWC-n8-c64-k64-g64-i28x28-f3x3-p1x1-s1x1-d1x1",
    "fwd-fp32-NHWC-n8-c64-k64-g1-i28x28-f1x1-p0x0-s1x1-d1x1",
    "fwd-fp32-NCHW-n8-c64-k64-g1-i28x28-f3x3-p1x1-s1x1-d1x1",
]


@pytest.mark.parametrize("solver", registry.select(), ids=lambda solver: solver.name)
def test_random_problems_and_known_edges(solver):
    device = probe_device(0)
    problems = list(itertools.islice(applicable_problems(solver, device), 8))
    if not problems:
        pytest.skip(f"{solver.name} does not run on {device.name}")
    if solver.operation == "conv":
        edges = (replace(problem, direction=problems[0].direction) for problem in EDGES.values())
        problems += [problem for problem in edges if solver.is_applicable(problem, device)]
    assert check_solver(solver, gpu=0, problems=problems, configs_per_problem=2) >= len(problems)


def test_hoppers_special_paths():
    if (device := probe_device(0)).compute_capability != 90:
        pytest.skip("needs Hopper")
    cases = []
    for name in PATHS:
        best, *others = path_cases(name, device)
        cases += [best, *others[-1:]]
    trials = zip(cases, measure(cases, 0, timed=False), strict=True)
    outcomes = {(case.problem.key, trial.outcome) for case, trial in trials}
    assert outcomes == {(case.problem.key, "ok") for case in cases}


@pytest.mark.parametrize("key", CHAINABLE)
def test_chained_calls_in_one_graph_replay_after_other_allocations(key):
    """Launches overlap, so a kernel that does not wait for its predecessor reads poison here."""
    import cupy

    from solvers.cuda.executable import Executable

    problem, device, stream = Problem.from_key(key), probe_device(0), cupy.cuda.Stream(non_blocking=True)
    source, result = ("x", "y") if problem.direction == "fwd" else ("y", "x")

    def as_bytes(array):
        return array.ravel(order="K").view(np.uint8)

    for solver in registry.applicable(problem, device):
        plan = solver.plan(problem, device, solver.default_config(problem, device))
        run = Executable(plan, problem.buffers, 0, settings.current().kernels, problem.scalars)
        with stream:
            links = [cupy.zeros(problem.size_bytes(source), np.uint8) for _ in range(CHAIN_LENGTH + 1)]
            weights = cupy.zeros(problem.size_bytes("w"), np.uint8)
            workspace = cupy.empty(plan.workspace_bytes, np.uint8)
            calls = [
                {source: read, "w": weights, result: written, "workspace": workspace}
                for read, written in itertools.pairwise(links)
            ]
            addresses = [
                tuple(call[name].data.ptr if name in call else 0 for name in BUFFERS) for call in calls
            ]
            run(addresses[0], stream.ptr)
            stream.synchronize()
            stream.begin_capture()
            for each in addresses:
                run(each, stream.ptr)
            graph = stream.end_capture()

            for seed in range(2):
                operands = random_operands(problem, seed)
                operands["w"] /= 4  # keeps the chain within fp16's range
                links[0].set(as_bytes(operands[source]))
                weights.set(as_bytes(operands["w"]))
                for poisoned in (*links[1:], workspace):
                    poisoned.fill(0xFF)
                others = [cupy.full(2**21 << seed, 0xFF, np.uint8) for _ in links]
                run((*[others[index].data.ptr for index in range(3)], 0, 0, workspace.data.ptr), stream.ptr)
                graph.launch(stream)
                stream.synchronize()
                for link in links[1:]:
                    values = dense_array(problem, result, link.get())
                    verdict = compare(problem, operands, values, convolve(problem, operands))
                    assert verdict, f"{solver.name}: {verdict}"
                    operands[source] = values
