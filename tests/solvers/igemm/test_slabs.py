from dataclasses import replace
from functools import partial
from random import Random

import pytest

from solvers.problem import Problem
from tests.emulator import H100, check, needs_compiler
from tests.solvers.igemm.configs import check_config_rule, hopper_config

LAYER = "fwd-fp16-NCHW-n2-c72-k24-g1-i10x12-f3x3-p1x1-s1x1-d1x1"
TWO_SMS = replace(H100, sm_count=2)  # so that a block takes many tiles, and its rings go round

solver_and_config = partial(hopper_config, slab_axes=2, depth_bytes=128, tile_n=32, overlap=2)


@pytest.mark.parametrize(
    ("reason", "old", "accepted", "refused"),
    [
        ("forward and backward-data", "fwd", "bwd-data", "bwd-weights"),
        ("stems", "c72", "c9", "c8"),
        ("several taps", "f3x3", "f2x3", "f1x3"),
        ("several taps", "f3x3", "f3x2", "f3x1"),
        ("stride of 1", "s1x1", "s1x1", "s2x1"),
        ("stride of 1", "s1x1", "s1x1", "s1x2"),
        ("do not fit in shared memory", "i10x12", "i10x256", "i10x448"),
    ],
)
def test_rule(reason, old, accepted, refused):
    check_config_rule(solver_and_config, LAYER, reason, old, accepted, refused)


def test_a_block_with_one_consumer_has_too_few_registers_to_transpose():
    check_config_rule(partial(solver_and_config, overlap=0), LAYER, "would spill", "NCHW", "NHWC", "NCHW")


def random_layer(chance, axes, channels_last):
    """Up to three axes, with any padding and dilation, and any stride on those that share no slab."""
    sizes = [(1, chance.randint(1, 4))[chance.random() < 0.3], chance.randint(1, 9), chance.randint(1, 24)]
    taps = [chance.randint(1, 2) if sizes[0] > 1 else 1, chance.randint(axes, 3), chance.randint(2, 4)]
    dilation = [chance.randint(1, 2) for _ in range(3)]
    reach = [(count - 1) * step for count, step in zip(taps, dilation, strict=True)]
    pad = [
        chance.randint(max(0, span - size + 2) // 2, span + 1)
        for span, size in zip(reach, sizes, strict=True)
    ]
    return Problem(
        direction=chance.choice(["fwd", "bwd-data"]),
        dtype="fp16",
        channels_last=channels_last,
        n=chance.randint(1, 5),
        c=chance.choice([16, 20, 64, 72]),
        k=chance.choice([16, 24, 72]),
        input=tuple(sizes),
        filter=tuple(taps),
        pad=tuple(pad),
        dilation=tuple(dilation),
        stride=(chance.randint(1, 2), chance.randint(1, 3 - axes), 1),
        alignment_bytes=chance.choice([2, 16, 16, 16]),
    )


@needs_compiler
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("axes", [1, 2])
def test_random_geometries(axes, channels_last):
    chance = Random(axes)
    for _ in range(12):
        problem = random_layer(chance, axes, channels_last)
        solver, config = solver_and_config(problem, slab_axes=axes)
        check(solver, problem, TWO_SMS, config)


def test_channels_first_only_packs_its_weights():
    problem = Problem.parse("fwd-bf16-NCHW-n1-c128-k128-g1-i1x25603-f1x11-p0x25-s1x1-d1x5")
    solver, config = solver_and_config(problem, slab_axes=1)
    assert solver.plan(problem, H100, config).workspace_bytes == problem.size_bytes("w")


@needs_compiler
@pytest.mark.parametrize("slab_axes", [0, 2])
@pytest.mark.parametrize(
    "layer", ["fp16-NCHW-n9-c128-k128-g32", "fp16-NHWC-n9-c64-k128-g1", "fp32-NCHW-n9-c32-k64-g1"]
)
def test_b_stays_in_the_stages_from_tile_to_tile(layer, slab_axes):
    problem = Problem.parse(f"fwd-{layer}-i14x14-f3x3-p1x1-s1x1-d1x1" + "-tf32" * ("fp32" in layer))
    device = replace(H100, sm_count=3)  # of which two tiles of B leave one idle
    solver, config = solver_and_config(problem, slab_axes=slab_axes, keeps_b=1, shares_taps=1, tile_n=64)
    params = solver.plan(problem, device, config).steps[-1].params
    assert params["b_loading_tiles"] < params["schedule"]["tiles"]
    check(solver, problem, device, config)
