"""Wherever a solver applies, its configs match the reference. GPU kernels run in the emulator."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from solvers import Problem, registry
from solvers.buffers import DIRECTIONS
from solvers.device import CPU
from solvers.reference.base import SMALL_ELEMENTS
from solvers.reference.conv_cases import random_problem, scaled_down
from tests.contract.covering import covering_cases
from tests.contract.reported import REPORTED
from tests.contract.targets import A100, GPUS, H100, RTX5090, targets
from tests.emulator import check
from tuner.contract.cases import sampled_cases

COVERING_CASES = {CPU: 60, H100: 26, A100: 8, RTX5090: 3}


def edge(**fields):
    return Problem(
        **{"dtype": "fp16", "n": 2, "c": 16, "k": 32, "input": (16, 16), "filter": (3, 3)} | fields
    )


# Each sits where only one rule keeps a solver off its fastest path, or where a known formula goes wrong.
EDGES = {
    "1x1": edge(filter=(1, 1)),
    "padded 1x1": edge(input=(14, 14), filter=(1, 1), pad=(1, 1)),
    "padded 1x1 with whole vectors in x and y": edge(filter=(1, 1), pad=(4, 4)),
    "1x1 padded only before": edge(filter=(1, 1), pad=(0, 1), output=(16, 16)),
    "1x1 padded only after": edge(filter=(1, 1), output=(16, 24)),
    "1x1x1 padded only in depth": edge(input=(2, 8, 8), filter=(1, 1, 1), pad=(1, 0, 0)),
    "1x1 with planes of no whole vectors": edge(input=(7, 7), filter=(1, 1)),
    "1x1 with pointers off by one element": edge(filter=(1, 1), alignment_bytes=2),
    "pointers off by half a vector": edge(pad=(1, 1), alignment_bytes=8),
    "channels of half a vector": edge(c=20, k=12, pad=(1, 1)),
    "depthwise with pointers off by one element": edge(c=32, groups=32, pad=(1, 1), alignment_bytes=2),
    "one pixel and channel past a tile": edge(n=1, c=129, k=129, input=(1, 257), filter=(1, 1)),
    "one pixel and vector short of a tile": edge(n=1, c=120, k=120, input=(15, 17), pad=(1, 1)),
    "stride above the filter": edge(filter=(2, 1), stride=(3, 2)),
    "phases with uneven taps": edge(filter=(4, 5), pad=(1, 2), stride=(3, 4)),
    "stride and dilation with a common factor": edge(pad=(2, 2), stride=(2, 4), dilation=(2, 6)),
    "stride 5 with an unread border": edge(input=(19, 22), filter=(7, 3), stride=(5, 5)),
    "one output": edge(n=1, k=1, input=(3, 3)),
}


def check_every_solver(problem, gpu, seed=0):
    """With its default config, or given a seed with a sampled one."""
    for device in (CPU, gpu):
        solvers = registry.applicable(problem, device)
        assert "direct" in [solver.name for solver in solvers]
        for solver in solvers:
            config = sampled_cases(solver, problem, device, 2 + seed % 2, seed)[-1].config if seed else None
            check(solver, problem, device, config, seed)


@pytest.mark.parametrize(("solver", "device"), targets(CPU, *GPUS))
def test_cases_that_cover_the_solver(solver, device):
    count = COVERING_CASES[device]
    # `fir` spends a whole tile on each short line, which is slow to emulate.
    max_elements = SMALL_ELEMENTS // 16 if solver.name == "fir" else SMALL_ELEMENTS
    for seed, case in enumerate(covering_cases(solver, device, count, 2 * count, max_elements)):
        check(solver, case.problem, device, case.config, seed)


@settings(max_examples=25)
@given(st.randoms(use_true_random=False).map(random_problem), st.sampled_from(GPUS), st.integers(0, 9))
def test_any_problem(problem, gpu, seed):
    check_every_solver(problem, gpu, seed)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", EDGES)
def test_known_edges(name, direction):
    for channels_last in (False, True):
        check_every_solver(replace(EDGES[name], direction=direction, channels_last=channels_last), H100)


@pytest.mark.parametrize("problem", REPORTED, ids=REPORTED.values())
def test_shapes_that_broke_other_libraries(problem):
    if problem.taps > 512:  # `scaled_down` keeps windows whole, and 1,024 phases are slow to emulate
        taps, stride = problem.filter[2] // 32, problem.stride[2] // 32
        width = 5 * stride + taps
        problem = replace(
            problem, input=(width,), filter=(taps,), stride=(stride,), pad=(), dilation=(), output=()
        )
    check_every_solver(scaled_down(problem), H100)
