"""The rules of `depthwise`, and the ways in which its tiles meet."""

import numpy as np
import pytest

from solvers import Problem
from solvers.depthwise.solver import Depthwise
from solvers.depthwise.tiling import MAX_SHARED_BYTES
from solvers.device import CPU, NAMED_DEVICES
from solvers.reference import compare, convolve, random_operands
from tests.emulator import H100, check, run_plan
from tuner.contract import Rule, check_rules

SOLVER = Depthwise()


def key(kind="fwd-fp16-NCHW", *, n=2, c=2, k=2, g=2, i="9x10", f="3x3", p="1x1", s="1x1", d="1x1"):
    return f"{kind}-n{n}-c{c}-k{k}-g{g}-i{i}-f{f}-p{p}-s{s}-d{d}"


def config(columns, channels=1, tile_kib=6, threads=128, waves=1, band=1):
    return {
        "columns": columns,
        "band": band,
        "channels": channels,
        "tile_kib": tile_kib,
        "threads": threads,
        "waves": waves,
    }


WEIGHTS = "bwd-weights-fp16-NCHW"
RULES = [
    Rule("needs a GPU", key(), key(), refused_device=CPU),
    Rule("at most 4 input or output channels", key(c=8, k=10), key(c=10, k=10)),
    Rule("at most 4 input or output channels", key(c=10, k=8), key(c=10, k=10)),
    Rule("at most 64 taps", key(i="70x10", f="64x3"), key(i="70x10", f="65x3")),
    Rule("at most 64 taps", key(i="1x80", f="1x64", p="0x0"), key(i="1x80", f="1x65", p="0x0")),
    Rule("strides of at most 8", key("bwd-data-fp16-NCHW", i="20x20", s="8x8"), key(i="20x20", s="1x9")),
    Rule("reach at most 128", key(i="3x140", d="1x64"), key(i="3x140", f="3x2", d="1x129")),
    Rule("reach at most 128", key(p="1x128"), key(p="1x129")),
    Rule("32-bit offsets", key(i="32768x32766"), key(i="32768x32767")),
    Rule("at most 4096 terms", key(c=8, i="32x32", f="32x32"), key(c=8, i="33x32", f="33x32")),
    Rule("registers and shared memory", key(WEIGHTS, c=512, k=2), key(WEIGHTS, c=514, k=2)),
    Rule("registers and shared memory", key(i="4000x10", d="1000x1"), key(i="20000x10", d="9000x1")),
]
# Each is cut into many tiles by the smallest budget.
TILINGS = {
    "rows of whole vectors": ("fp16-NCHW-n2-c2-k2-g2-i70x40-f3x3-p1x1-s1x1-d1x1", config(8)),
    "rows that start inside a vector": ("bf16-NCHW-n2-c3-k3-g3-i91x37-f5x3-p2x1-s2x2-d1x1", config(7)),
    "several small planes": ("fp16-NCHW-n7-c19-k19-g19-i7x7-f3x3-p1x1-s1x1-d1x1", config(7)),
    "parts of a long row": ("fp32-NCHW-n2-c2-k2-g2-i1x3001-f1x4-p0x5-s1x3-d1x2", config(4)),
    "slabs of channels": ("fp16-NHWC-n2-c136-k136-g136-i15x17-f3x3-p1x1-s2x2-d1x1", config(4, 4)),
    "slabs that start inside a vector": (
        "fp16-NDHWC-n2-c22-k22-g22-i7x9x18-f3x3x3-p1x1x1-s2x1x1-d1x2x1",
        config(7, 2),
    ),
    "bands that divide the plane": ("fp16-NCHW-n3-c8-k8-g8-i14x14-f3x3-p1x1-s1x1-d1x1", config(14, band=7)),
    "bands past the last row": ("fp16-NHWC-n2-c6-k6-g6-i37x21-f5x5-p2x2-s2x2-d1x1", config(2, 2, band=2)),
    "bands with rows that no tap hits": (
        "fp32-NCHW-n2-c3-k3-g3-i41x30-f2x2-p0x0-s3x3-d1x1",
        config(4, band=4),
    ),
    "tiles that cut through a group": ("fp32-NHWC-n2-c30-k45-g15-i12x15-f3x2-p1x0-s1x1-d1x1", config(4)),
}


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rule(rule):
    check_rules(SOLVER, [rule])


@pytest.mark.parametrize("direction", ["fwd", "bwd-data", "bwd-weights"])
@pytest.mark.parametrize(("shape", "chosen"), TILINGS.values(), ids=TILINGS)
def test_tiles_meet(direction, shape, chosen):
    epilogue = {"fwd": "-bias-residual-relu", "bwd-data": "-bias", "bwd-weights": "-deterministic"}[direction]
    problem = Problem.parse(f"{direction}-{shape}{epilogue}")
    assert SOLVER.plan(problem, H100, chosen).steps[0].grid[0] > 2
    check(SOLVER, problem, H100, chosen)


def test_a_thread_takes_several_channels_only_where_they_are_aligned_neighbours():
    def accepts(text):
        return SOLVER.accepts(Problem.parse(text), H100, config(4, channels=4))

    last = "fwd-fp16-NHWC"
    assert accepts(key(last, c=12, k=12, g=12) + "-align8")
    assert not accepts(key(last, c=12, k=12, g=12) + "-align4")
    assert not accepts(key(last, c=14, k=14, g=14))
    assert not accepts(key(last, c=12, k=24, g=12))
    assert not accepts(key(c=12, k=12, g=12))


def test_bands_need_rows_that_follow_the_columns_rule():
    def accepts(text):
        return SOLVER.accepts(Problem.parse(text), H100, config(4, band=2))

    assert accepts(key())
    for change in ({"f": "2x3"}, {"p": "0x1"}, {"s": "2x1"}, {"d": "2x2"}, {"c": 4}):
        assert not accepts(key(**change)), change


def test_long_gradient_sums_are_split_however_few_the_multiprocessors():
    problem = Problem.parse(key("bwd-weights-fp32-NHWC", n=512, c=64, k=64, g=64, i="112x112"))
    for chosen in SOLVER.configs(problem, H100):
        launch = SOLVER.plan(problem, H100, chosen).steps[0]
        sharers = launch.params["splits"] * launch.params["tiling"]["members"]
        assert 512 * 112 * 112 / sharers <= 4096, chosen


def test_gaps_between_short_runs_do_not_overflow_shared_memory():
    problem = Problem.parse(key("fwd-int8-NHWC", n=8, c=301, k=301, g=301, i="300x300", f="15x15", p="7x7"))
    device = NAMED_DEVICES["rtx4090"]
    for chosen in SOLVER.configs(problem, device):
        assert (
            SOLVER.plan(problem, device, chosen).steps[0].shared_bytes
            <= MAX_SHARED_BYTES
            < device.shared_bytes
        )


def test_an_infinity_in_x_reaches_only_the_weights_that_meet_it():
    problem = Problem.parse(key("bwd-weights-fp32-NCHW", i="1x9", f="1x3", p="0x0"))
    operands = random_operands(problem)
    exact = convolve(problem, operands)
    operands["x"][..., -1] = np.inf
    result = run_plan(SOLVER.plan(problem, H100, config(4)), problem, H100, operands)
    assert not np.isfinite(result[..., 2]).any()
    np.testing.assert_allclose(result[..., :2], exact[..., :2], rtol=1e-4)


@pytest.mark.gpu
def test_images_past_2_to_the_31_elements():
    """Only the last image is not zero, so the reference needs only that one."""
    import cupy

    import tuner

    one = Problem.parse(key(n=1, c=4, k=4, g=4, i="128x128"))
    operands = random_operands(one)
    operands["y"] = operands["x"]
    x = cupy.zeros((2**15 + 1, 4, 128, 128), np.float16)
    x[-1] = cupy.asarray(operands["x"][0, :, 0])
    w, geometry = cupy.asarray(operands["w"][:, :, 0]), {"padding": 1, "groups": 4}
    calls = {
        "fwd": lambda: tuner.conv_forward(x, w, **geometry)[-1:],
        "bwd-data": lambda: tuner.conv_backward_data(x, w, x.shape, **geometry)[-1:],
        "bwd-weights": lambda: tuner.conv_backward_weights(x, x, w.shape, **geometry),
    }
    for name in ("depthwise", "direct"):
        for direction, call in calls.items():
            problem = Problem.parse(one.key.replace("fwd", direction))
            with tuner.options(only_solver=name):
                result = call().get()[:, :, None]
            verdict = compare(problem, operands, result, convolve(problem, operands))
            assert verdict, f"{name} {direction}: {verdict}"
