"""The rules of `depthwise-planes`, and the ways that it divides a batch."""

import pytest

from solvers import Problem, registry
from tests.emulator import H100, check
from tuner.contract import Rule, check_rules

SOLVER = registry.all_solvers()["depthwise-planes"]


def key(direction="bwd-weights", layout="NHWC", n=2, c=8, k=8, groups=8, size="7x7", taps="3x3", pad="1x1"):
    return f"{direction}-bf16-{layout}-n{n}-c{c}-k{k}-g{groups}-i{size}-f{taps}-p{pad}-s1x1-d1x1"


RULES = [
    Rule("computes bwd-weights", key(), key("fwd")),
    Rule("sm_80", key(), key(), "a100", "t4"),
    Rule("channels last", key(), key(layout="NCHW")),
    Rule("plain depthwise", key(), key(k=16)),
    Rule("256 pixels", key(size="16x16"), key(size="257x1")),
    Rule("256 pixels", key(size="14x14", pad="2x2"), key(size="15x15", pad="2x2")),
    Rule("5000 products", key(size="10x20", taps="5x5", pad="2x2"), key(size="67x3", taps="5x5", pad="2x2")),
    Rule("registers", key(size="3x60"), key(size="3x61")),
    Rule("49 taps", key(taps="7x7", pad="3x3"), key(taps="5x10", pad="2x4")),
    Rule("32 bits", key(n=2**27), key(n=2**27 + 1)),
]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rules(rule):
    check_rules(SOLVER, [rule])


@pytest.mark.parametrize(("images", "launches"), [(1, 2), (4, 1)])
@pytest.mark.parametrize("channels", [1, 2])
def test_a_ragged_batch_is_summed_whole_or_in_splits(channels, images, launches):
    problem = Problem.parse(key(n=37, c=22, k=22, groups=22, size="5x7"))
    config = {"channels": channels, "lanes": 8, "threads": 128, "images": images}
    assert len(SOLVER.plan(problem, H100, config).steps) == launches
    check(SOLVER, problem, H100, config)
