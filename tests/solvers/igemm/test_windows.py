import itertools
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from solvers.igemm.windows import window_refusal
from solvers.problem import Problem
from solvers.reference.conv_cases import random_problem
from tests.emulator import H100, check, needs_compiler
from tests.solvers.igemm.configs import check_config_rule, hopper_config

STEM = "fwd-fp16-NCHW-n1-c3-k16-g1-i20x20-f3x3-p1x1-s2x2-d1x1"

solver_and_config = partial(hopper_config, windows=1, word_stages=3, depth_bytes=128, tile_n=32)


@pytest.mark.parametrize(
    ("reason", "old", "accepted", "refused"),
    [
        ("one group", "c3-k16-g1", "c4-k16-g1", "c4-k16-g2"),
        ("run of several pixels", "f3x3", "f3x4", "f3x1"),
        ("spread a NaN", "f3x3-p1x1", "f3x2-p1x0", "f3x2-p1x1"),
        ("run of several pixels", "d1x1", "d2x1", "d1x2"),
        ("multiples of 4 bytes", "i20x20", "i21x20", "i20x21"),
        ("multiples of 4 bytes", "s2x2", "s1x2", "s2x1"),
        ("multiples of 4 bytes", "d1x1", "d1x1-align4", "d1x1-align2"),
        ("stick out", "p1x1", "p15x1", "p16x1"),
        ("stick out", "p1x1", "p1x29", "p1x31"),
        ("32 bits", "n1-", "n894784-", "n894785-"),
    ],
)
def test_rule(reason, old, accepted, refused):
    check_config_rule(solver_and_config, STEM, reason, old, accepted, refused)


@needs_compiler
@pytest.mark.parametrize("pad", ["p15x29", "p0x30"])
@pytest.mark.parametrize("direction", ["fwd", "bwd-weights"])
def test_the_widest_padding(direction, pad):
    problem = Problem.parse(f"{direction}-fp16-NCHW-n2-c2-k8-g1-i20x10-f18x35-{pad}-s3x2-d1x1")
    solver, config = solver_and_config(problem)
    check(solver, problem, H100, config)


@needs_compiler
def test_random_geometries():
    chance, plain = Random(0), dict(bias=False, residual=False, scale=False, activation=None, out_dtype=None)
    plain |= dict(dtype="fp16", alignment_bytes=16)
    drawn = (replace(random_problem(chance, 2**12), **plain) for _ in itertools.count())
    taken = (problem for problem in drawn if solver_and_config(problem)[0].is_applicable(problem, H100))
    for problem in itertools.islice(itertools.filterfalse(window_refusal, taken), 16):
        solver, config = solver_and_config(problem)
        check(solver, problem, H100, config)


def test_a_patch_embedding_is_one_launch_with_no_workspace():
    problem = Problem.parse("fwd-bf16-NCHW-n64-c3-k768-g1-i224x224-f16x16-p0x0-s16x16-d1x1")
    solver, config = solver_and_config(problem)
    plan = solver.plan(problem, H100, config)
    assert (len(plan.steps), plan.workspace_bytes) == (1, 0)


@needs_compiler
@pytest.mark.parametrize("direction", ["fwd", "bwd-weights"])
def test_words_past_a_window_are_aligned_with_one_channel_last(direction):
    problem = Problem.parse(f"{direction}-bf16-NHWC-n5-c1-k32-g1-i1x14-f1x7-p0x3-s1x2-d1x1")
    solver, config = solver_and_config(problem)
    check(solver, problem, H100, config)
