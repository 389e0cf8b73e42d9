"""Backward-data whose tiles also store the zeros of the pixels that the layer skips."""

import pytest

from solvers.igemm.tiles import Misfit
from solvers.igemm.zero_fill import ZERO_FILL
from solvers.problem import Problem
from solvers.registry import select
from tests.emulator import H100, check, needs_compiler

SHORTCUT = "f1x1-p0x0-s2x2-d1x1"
# Each with the pixels or channels that one store takes from the tile.
LAYERS = {
    "lines of whole vectors": (f"fp16-NCHW-n2-c24-k16-g1-i6x16-{SHORTCUT}", 4),
    "lines of odd length": (f"bf16-NCHW-n3-c72-k24-g1-i14x14-{SHORTCUT}", 1),
    "pointers off by half a vector": (f"fp16-NCHW-n2-c24-k16-g1-i6x16-{SHORTCUT}-align8", 2),
    "fp32 in groups": (f"fp32-NCHW-n2-c24-k16-g2-i6x16-{SHORTCUT}", 2),
    "one axis": ("fp16-NCHW-n2-c24-k16-g1-i1x132-f1x1-p0x0-s1x2-d1x1", 2),
    "taps along an axis without a stride": ("fp16-NCDHW-n1-c8-k16-g1-i3x4x8-f3x1x1-p1x0x0-s1x2x2-d1x1x1", 4),
    "three axes": ("fp16-NCDHW-n2-c8-k16-g1-i4x4x12-f1x1x1-p0x0x0-s2x2x2-d1x1x1", 2),
    "channels last": (f"fp16-NHWC-n2-c24-k16-g1-i6x10-{SHORTCUT}", 8),
    "channels last, ragged": (f"fp16-NHWC-n2-c6-k16-g1-i6x10-{SHORTCUT}", 2),
}
SOLVERS = pytest.mark.parametrize("solver", select("igemm-v4r1-bwd-data"), ids=lambda solver: solver.name)


def best_with_zero_fill(solver, problem, **wanted):
    wanted["interleave"] = ZERO_FILL
    return next(each for each in solver.candidates(problem, H100) if wanted.items() <= each.items())


@needs_compiler
@SOLVERS
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, solver):
    key, store_vector = LAYERS[name]
    problem = Problem.parse(f"bwd-data-{key}")
    config = best_with_zero_fill(solver, problem, split_fill_percent=0)
    assert solver.plan(problem, H100, config).steps[-1].params["output"]["store_vector"] == store_vector
    check(solver, problem, H100, config)


@needs_compiler
@SOLVERS
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
def test_each_split_of_k_has_its_zeros(layout, solver):
    problem = Problem.parse(f"bwd-data-fp16-{layout}-n1-c16-k512-g1-i4x8-{SHORTCUT}")
    config = best_with_zero_fill(solver, problem) | {"split_fill_percent": 100}
    assert solver.tiling(problem, H100, config).grid.all_splits > 1
    check(solver, problem, H100, config)


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        (f"i7x8-{SHORTCUT}", "even size"),
        (f"i8x7-{SHORTCUT}", "even size"),
        ("i8x8-f1x1-p1x1-s2x2-d1x1", "no padding"),
        ("i8x8-f2x1-p0x0-s2x2-d1x1", "one tap"),
        ("i12x8-f1x1-p0x0-s4x2-d1x1", "stride of 2"),
        ("i8x8-f1x1-p0x0-s2x1-d1x1", "along the width"),
        (f"i8x8-{SHORTCUT}-bias", "epilogue"),
        (f"i8x8-{SHORTCUT}-align2", "aligned"),
    ],
)
def test_a_refusal_names_its_cause(key, reason):
    solver, problem = (
        select("igemm-v4r1-bwd-data")[0],
        Problem.parse(f"bwd-data-fp16-NCHW-n2-c16-k16-g1-{key}"),
    )
    with pytest.raises(Misfit, match=reason):
        solver.tiling(problem, H100, {**solver.default_config(problem, H100), "interleave": ZERO_FILL})
