"""The rules of `fir`, and its phases, chunks and splits."""

from dataclasses import replace

import pytest

from solvers import Problem, registry
from solvers.buffers import DIRECTIONS
from tests.emulator import H100, check
from tuner.contract import Rule, check_rules, check_solver

SOLVER = registry.all_solvers()["fir"]


def key(n=2, c=1, k=1, size=700, taps=65, pad=0, stride=1, dilation=1):
    return f"fwd-fp32-NCHW-n{n}-c{c}-k{k}-g1-i1x{size}-f1x{taps}-p0x{pad}-s1x{stride}-d1x{dilation}"


RULES = [
    Rule("16 taps", key(taps=16), key(taps=15)),
    Rule("sm_80", key(), key(), "a100", "t4"),
    Rule("at most 4 input or output", key(c=4, k=9), key(c=5, k=9)),
    Rule("not both", key(stride=2), key(stride=2, dilation=2)),
    Rule("up to 2^16", key(stride=2**16), key(stride=2**16 + 1)),
    Rule("under 2^30", key(n=2**20 - 1, size=1024), key(n=2**20, size=1024)),
    Rule("under 2^30", key(pad=2**28, stride=99), key(pad=2**29, stride=99)),
    Rule("2048 lines", key(c=2048), key(c=2049)),
]
LAYERS = {
    "several tiles and chunks": key(size=1400, taps=601, pad=300),
    "causal, and as long as its input": key(n=1, size=600, taps=600, pad=599),
    "decimating": key(c=2, k=3, size=1001, taps=41, pad=19, stride=3),
    "a stride above the filter": key(size=333, taps=17, pad=5, stride=20),
    "dilated": key(c=2, size=900, taps=33, pad=7, dilation=5),
    "groups, channels last": "fwd-fp32-NHWC-n2-c6-k9-g3-i2x150-f1x40-p0x3-s1x2-d1x1",
    "along the height": "fwd-fp32-NCHW-n1-c2-k2-g2-i140x5-f19x3-p9x2-s2x2-d1x2",
    "along the depth": "fwd-fp32-NDHWC-n1-c2-k1-g1-i40x4x3-f16x2x2-p0x1x0-s1x3x1-d2x1x1-o12x2x2",
}


def cases():
    for name, layer in LAYERS.items():
        for direction in DIRECTIONS:
            yield pytest.param(replace(Problem.parse(layer), direction=direction), id=f"{name}, {direction}")


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rules(rule):
    check_rules(SOLVER, [rule])


@pytest.mark.parametrize("problem", list(cases()))
@pytest.mark.parametrize(("strip", "warps"), [(8, 1), (12, 4)])
def test_layers(problem, strip, warps):
    check(SOLVER, problem, H100, {"strip": strip, "warps": warps, "sm_warps": 16})


@pytest.mark.gpu
def test_layers_on_the_gpu():
    problems = [case.values[0] for case in cases()]
    assert check_solver(SOLVER, gpu=0, problems=problems, configs_per_problem=3) == 3 * len(problems)
