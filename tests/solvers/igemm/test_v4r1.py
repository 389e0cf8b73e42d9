import itertools

import pytest

from solvers.igemm.gemm import lower
from solvers.igemm.v4r1 import backward_axes
from solvers.problem import Problem
from solvers.registry import select
from tests.emulator import H100, check, needs_compiler

V4R1 = select("ConvHipImplicitGemmBwdDataV4R1Xdlops")
PADDED_1X1 = (
    "test_conv2d --half --input 8 16 14 14 --weights 32 16 1 1 --pads_strides_dilations 1 1 1 1 1 1"
    " --disable-forward --disable-backward-weights"
)


def test_the_phases_hold_every_product_once_and_every_pixel_once():
    for size, taps, pad, stride, dilation in itertools.product(
        (1, 3, 14, 37), range(1, 10), (0, 1, 4), range(1, 7), range(1, 5)
    ):
        if dilation * (taps - 1) >= size + 2 * pad:
            continue
        axes = {"input": size, "filter": taps, "pad": pad, "stride": stride, "dilation": dilation}
        problem = Problem(direction="bwd-data", n=1, c=1, k=1, **{name: (v,) for name, v in axes.items()})
        axis, outputs = backward_axes(problem)[2], range(problem.output[2])
        expected = [(o * stride + t * dilation - pad, o, t) for o in outputs for t in range(taps)]
        pixels, products = [], []
        for phase in axis.phases:
            for position in range(phase.positions):
                pixels.append(phase.residue + position * axis.phase_stride)
                for j in range(phase.taps):
                    o = position + phase.first_offset + j * axis.dilation
                    if o in outputs:
                        products.append((pixels[-1], o, phase.first_tap + j * axis.tap_step))
        assert sorted(pixels) == list(range(size)), problem
        assert sorted(products) == sorted(each for each in expected if 0 <= each[0] < size), problem


@needs_compiler
@pytest.mark.parametrize("solver", V4R1, ids=lambda solver: solver.name)
def test_a_padded_1x1_filter_is_accepted_and_right(solver):
    problem = Problem.parse(PADDED_1X1)
    assert solver.is_applicable(problem, H100)
    check(solver, problem, H100)


@needs_compiler
@pytest.mark.parametrize(
    ("key", "in_place"),
    [
        ("bwd-data-fp16-NCHW-n2-c16-k32-g1-i16x16-f1x1-p0x0-s1x1-d1x1", True),
        ("bwd-data-fp16-NCHW-n2-c16-k32-g1-i15x16-f1x1-p0x0-s2x2-d1x1", True),
        ("bwd-data-fp32-NCDHW-n2-c16-k32-g1-i4x6x6-f1x1x1-p0x0x0-s1x1x1-d1x1x1", True),
        ("bwd-data-fp16-NCHW-n2-c16-k32-g1-i14x16-f1x1-p1x0-s1x1-d1x1", False),
        ("bwd-data-fp16-NCHW-n2-c16-k32-g1-i16x14-f1x1-p0x0-s1x1-d1x1-o16x16", False),
        ("bwd-data-fp16-NCHW-n2-c16-k32-g1-i16x16-f1x1-p0x0-s1x1-d1x1-align8", False),
        ("bwd-data-fp16-NCHW-n2-c16-k32-g1-i14x14-f1x1-p0x0-s1x1-d1x1", False),
    ],
)
def test_dy_is_read_in_vectors_where_it_is_unpadded_and_aligned(key, in_place):
    problem = Problem.parse(key)
    a = lower(problem, {"depth_bytes": 128, "shares_taps": 0, "interleave": 0}).a
    assert (a.planar and a.pointer.buffer == "y") == in_place
    for solver in V4R1:
        check(solver, problem, H100)
