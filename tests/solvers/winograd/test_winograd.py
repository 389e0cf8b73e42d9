"""The rules of `winograd`, and the edges of its tiles."""

import pytest

from solvers import Problem, registry
from solvers.buffers import DIRECTIONS
from tests.emulator import A100, H100, check
from tuner.contract import Rule, check_rules

PORTABLE, HOPPER = (registry.all_solvers()[name] for name in ("winograd", "winograd-wgmma"))


def key(direction="fwd", dtype="fp32", layout="NCHW", n=2, c=8, k=12, groups=1, **windows):
    sizes = {"i": "6x6", "f": "3x3", "p": "1x1", "s": "1x1", "d": "1x1"} | windows
    return f"{direction}-{dtype}-{layout}-n{n}-c{c}-k{k}-g{groups}-" + "-".join(map("".join, sizes.items()))


IN_3D = dict(layout="NCDHW", i="2x6x6", f="1x3x3", p="0x1x1", s="1x1x1", d="1x1x1")
RULES = [
    Rule("exact fp32", key(), key(dtype="bf16")),
    Rule("exact fp32", key(), key() + "-tf32"),
    Rule("3x3 filter", key(), key(f="3x2")),
    Rule("2-D", key(), key(**IN_3D)),
    Rule("no stride", key(), key(s="1x2")),
    Rule("or dilation", key(), key(d="2x1")),
    Rule("one group", key(), key(groups=2)),
    Rule("32 bits", key(n=131008, c=1024, i="2x2"), key(n=131009, c=1024, i="2x2")),
    Rule("32 bits", key(c=2**14, k=8188), key(c=2**14, k=8189)),
]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rules(rule):
    check_rules(HOPPER, [rule])


def test_each_needs_its_main_loops_gpu():
    check_rules(HOPPER, [Rule("sm_90", key(), key(), "h100", "a100")])
    check_rules(PORTABLE, [Rule("sm_80", key(), key(), "a100", "t4")])


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_tiles_that_hang_over_an_edge_or_lie_in_the_padding(layout, direction):
    for windows in (dict(i="5x9", p="0x3"), dict(i="1x4", p="2x1"), dict(i="6x7", p="0x0", o="5x4")):
        check(HOPPER, Problem.parse(key(direction, layout=layout, n=3, c=5, **windows)), H100)


@pytest.mark.parametrize("direction", ["fwd", "bwd-data"])
def test_the_last_transform_runs_the_whole_epilogue(direction):
    problem = Problem.parse(key(direction, i="5x7") + "-bias-residual-scale-hardswish-align4")
    check(PORTABLE, problem, A100)


@pytest.mark.parametrize(
    ("direction", "layout", "c", "packs"),
    [
        ("fwd", "NHWC", 32, False),
        ("fwd", "NHWC", 36, True),  # whose rows are padded
        ("bwd-data", "NHWC", 32, False),
        ("bwd-weights", "NCHW", 32, False),
        ("bwd-weights", "NHWC", 32, True),  # which is transposed
    ],
)
def test_a_transform_splits_b_where_packing_would_do_no_more(direction, layout, c, packs):
    problem = Problem.parse(key(direction, layout=layout, c=c, k=32))
    for solver, device in (HOPPER, H100), (PORTABLE, A100):
        plan = solver.plan(problem, device, solver.default_config(problem, device))
        assert any(kernel.name == "igemm_pack" for kernel in plan.kernels) == packs
        check(solver, problem, device)
