from dataclasses import replace
from functools import partial
from random import Random

import pytest

from solvers.igemm.gathered_b import GATHERED
from solvers.problem import Problem
from tests.emulator import H100, check, needs_compiler
from tests.solvers.igemm.configs import check_config_rule, hopper_config

LAYER = "fwd-fp16-NCHW-n2-c64-k24-g1-i10x12-f3x3-p1x1-s1x1-d1x1"
FEW_SMS = replace(H100, sm_count=9)  # so that a block takes several tiles

solver_and_config = partial(hopper_config, keeps_b=GATHERED, depth_bytes=128, tile_n=32, overlap=2)


@pytest.mark.parametrize(
    ("reason", "old", "accepted", "refused"),
    [
        ("only the w", "fwd", "bwd-data", "bwd-weights"),
        ("no stem", "c64", "c9", "c8"),
        ("16-bit and TF32", "fp16", "bf16", "fp32"),
        ("at most 131072 bytes", "k24", "k113", "k114"),
    ],
)
def test_rule(reason, old, accepted, refused):
    check_config_rule(solver_and_config, LAYER, reason, old, accepted, refused)


@pytest.mark.parametrize("direction", ["fwd", "bwd-data"])
def test_narrow_groups_take_one_launch_and_no_workspace(direction):
    problem = Problem.parse(f"{direction}-bf16-NCHW-n4-c128-k128-g32-i20x20-f3x3-p1x1-s1x1-d1x1")
    solver, config = solver_and_config(problem, slab_axes=2, tile_n=64)
    plan = solver.plan(problem, H100, config)
    assert (len(plan.steps), plan.workspace_bytes) == (1, 0)


def random_layer(chance):
    groups, dtype = chance.choice([1, 1, 2, 6, 16]), chance.choice(["fp16", "fp32"])
    widths = [4, 8, 16] if groups > 2 else [9, 20, 72]
    return Problem(
        direction=chance.choice(["fwd", "bwd-data"]),
        dtype=dtype,
        tf32=dtype == "fp32",
        channels_last=chance.random() < 0.5,
        n=2,
        alignment_bytes=chance.choice([4, 16, 16]),
        c=groups * chance.choice(widths),
        k=groups * chance.choice(widths),
        groups=groups,
        input=(chance.randint(2, 3), chance.randint(5, 9), chance.randint(5, 14)),
        filter=(chance.randint(1, 2), chance.randint(1, 3), chance.randint(1, 3)),
        pad=(0, chance.randint(0, 1), chance.randint(0, 2)),
        stride=(1, chance.randint(1, 3), chance.choice([1, 1, 2])),
        dilation=(1, chance.randint(1, 2), chance.randint(1, 2)),
    )


@needs_compiler
def test_random_layers():
    chance, checked = Random(0), 0
    while checked < 10:
        problem = random_layer(chance)
        solver, _ = solver_and_config(problem)
        if configs := [
            config for config in solver.configs(problem, FEW_SMS) if config["keeps_b"] == GATHERED
        ]:
            check(solver, problem, FEW_SMS, chance.choice(configs))
            checked += 1
