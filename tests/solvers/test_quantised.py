"""8-bit convolutions at their edges: rounding, saturation, NaN and long sums, emulated and on a GPU."""

import itertools
from dataclasses import replace
from random import Random

import numpy as np
import pytest

import tuner
from solvers import Problem, registry
from solvers.cuda.compiler import compile_kernel
from solvers.cuda.driver import probe_device
from solvers.reference import NUMPY_DTYPES, compare, convolve, dense_array, random_operands
from solvers.reference.conv_cases import random_problem
from tests.emulator import H100, check
from tests.solvers.runs import RUNNERS, results
from tuner.contract import Rule, check_rules
from tuner.contract.cases import sampled_cases
from tuner.tuning.measure import measure

FP8 = NUMPY_DTYPES["fp8"]
EVERY_FP8 = np.arange(256, dtype=np.uint8).view(FP8)
POINTWISE = "f1x1-p0x0-s1x1-d1x1"


def identity(problem):
    return np.eye(problem.k, problem.c // problem.groups).reshape(problem.shape("w"))


def test_the_key_names_the_results_type_unless_it_is_exact():
    layer = Problem(dtype="int8", n=1, c=4, k=4, input=(2, 2), filter=(1, 1))
    assert replace(layer, out_dtype="int32") == layer and layer.result_dtype == "int32"
    assert replace(layer, scale=True).key == f"{layer}-scale-outfp32"
    assert replace(layer, dtype="fp8").result_dtype == "fp32"
    chained = replace(layer, bias=True, residual=True, scale=True, activation="gelu_tanh", out_dtype="int8")
    assert chained.key == f"{layer}-bias-residual-scale-gelu_tanh-outint8"
    assert Problem.parse(chained.key) == chained
    assert [chained.operand_dtype(name) for name in chained.inputs] == [
        "int8",
        "int8",
        "fp32",
        "int8",
        "fp32",
    ]


def test_the_drivers_fp8_line_is_a_forward_problem():
    problem = Problem.parse("MIOpenDriver convfp8 -n 8 -c 16 -H 14 -W 14 -k 32 -y 1 -x 1")
    assert problem.key == f"fwd-fp8-NCHW-n8-c16-k32-g1-i14x14-{POINTWISE}-outfp32"


@pytest.mark.parametrize("runner", RUNNERS)
def test_every_fp8_value_is_read_exactly(runner):
    problem = Problem.parse(f"fwd-fp8-NCHW-n1-c1-k1-g1-i16x16-{POINTWISE}")
    x = EVERY_FP8.reshape(problem.shape("x"))
    for name, result in results(runner, problem, {"x": x, "w": identity(problem)}):
        np.testing.assert_array_equal(result, x.astype(np.float32), err_msg=name)


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_results_round_to_nearest_even_and_saturate(runner, layout, dtype):
    """Every value that the type holds, every tie, and their neighbours come in through the scale."""
    held = np.unique(EVERY_FP8.astype(np.float32))[:-1] if dtype == "fp8" else np.arange(-128, 128.0)
    ties = ((held[1:] + held[:-1]) / 2).astype(np.float32)
    beyond = [127.5, 128, -128.5, 449, 464, 465, -480, 3e9, -3e9, np.inf, -np.inf, np.nan]
    values = np.float32([*held, *ties, *np.nextafter(ties, -np.inf), *np.nextafter(ties, np.inf), *beyond])
    values = np.resize(values, 1040)
    clipped = np.clip(values, held[0], held[-1])
    wanted = clipped.astype(FP8).astype(np.float32) if dtype == "fp8" else np.rint(np.nan_to_num(clipped))
    problem = Problem.parse(f"fwd-{dtype}-{layout}-n1-c1-k1040-g1-i4x4-{POINTWISE}-scale-out{dtype}")
    operands = {"x": np.ones(problem.shape("x")), "w": np.ones(problem.shape("w")), "scale": values}
    for name, result in results(runner, problem, operands):
        assert (result.view(np.uint8) == result.view(np.uint8)[..., :1, :1]).all(), name
        np.testing.assert_array_equal(result[0, :, 0, 0, 0].astype(np.float32), wanted, err_msg=name)


@pytest.mark.parametrize("runner", RUNNERS)
def test_nan_reaches_only_the_results_that_it_is_summed_into(runner):
    problem = Problem.parse("fwd-fp8-NHWC-n1-c32-k16-g1-i8x8-f3x3-p1x1-s1x1-d1x1-scale-relu-outfp8")
    operands = random_operands(problem)
    operands["x"][0, 5, 0, 3, 7] = np.nan
    wanted = np.zeros(problem.shape("y"), bool)
    wanted[..., 2:5, 6:] = True
    for name, result in results(runner, problem, operands):
        assert (np.isnan(result) == wanted).all(), name


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("signs", ["mixed", "positive"])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_a_sum_of_50000_terms_keeps_the_tolerance(runner, signs, dtype):
    """Truncation errors pile up most where all terms have one sign. No solver may split this sum to pass."""
    problem = Problem.parse(f"fwd-{dtype}-NHWC-n1-c5568-k16-g1-i4x4-f3x3-p0x0-s1x1-d1x1-scale")
    operands = random_operands(problem)
    if signs == "positive":
        operands |= {name: np.abs(operands[name].astype(np.float32)).clip(0, 127) for name in "xw"}
    exact = convolve(problem, operands)
    for name, result in results(runner, problem, operands, split_fill_percent=0):
        verdict = compare(problem, operands, result, exact)
        print(name, verdict)
        assert verdict, f"{name}: {verdict}"


def test_an_8_bit_result_that_was_truncated_is_wrong():
    for dtype in ("int8", "fp8"):
        problem = Problem.parse(f"fwd-{dtype}-NHWC-n2-c32-k16-g1-i8x8-{POINTWISE}-scale-out{dtype}")
        operands, result = random_operands(problem), dense_array(problem, "y")
        exact = convolve(problem, operands)
        result[...] = np.rint(exact) if dtype == "int8" else exact
        assert compare(problem, operands, result, exact)
        result.view(np.uint8)[(np.abs(result.astype(float)) > np.abs(exact)) & (exact > 0)] -= 1
        assert not compare(problem, operands, result, exact)


def test_the_rules_give_their_reasons():
    solvers, layer = registry.all_solvers(), f"NHWC-n2-c32-k16-g1-i8x8-{POINTWISE}"
    fp8, int8, fp16 = (f"fwd-{dtype}-{layer}" for dtype in ("fp8", "int8", "fp16"))
    check_rules(solvers["igemm-fwd"], [Rule("sm_89", fp8, fp8, "rtx4090", "a100")])
    library_rules = [
        Rule("fp8", int8, fp8),
        Rule("never folded", int8, f"{int8}-scale"),
        Rule("never folded", int8, f"{int8}-outfp16"),
        Rule("scale", f"{fp16}-bias", f"{fp16}-bias-scale"),
        Rule("hardswish", f"{fp16}-relu", f"{fp16}-hardswish"),
    ]
    check_rules(solvers["gemm-rewrite"], library_rules)


@pytest.mark.gpu
def test_500_random_runs():
    device, cases = probe_device(0), []
    for seed in itertools.count():
        problem = random_problem(Random(seed), 2**16 if seed % 3 else 2**21)
        if problem.out_dtype:
            for solver in registry.applicable(problem, device):
                cases += sampled_cases(solver, problem, device, 3 if "wgmma" in solver.name else 1)
        if len(cases) >= 500:
            break
    trials = zip(cases, measure(cases, 0, timed=False), strict=True)
    assert not [f"{trial.outcome} {case}: {trial.detail}" for case, trial in trials if trial.outcome != "ok"]


@pytest.mark.parametrize("runner", RUNNERS[1:])
@pytest.mark.parametrize("swapped", [0, 1])
@pytest.mark.parametrize("epilogue", ["fp8-bias-scale-relu", "int8-scale", "fp8-residual-scale"])
def test_tiles_of_bytes_reach_their_places(runner, swapped, epilogue):
    dtype, suffixes = epilogue.split("-", 1)
    problem = Problem.parse(f"fwd-{dtype}-NHWC-n3-c32-k112-g1-i9x9-{POINTWISE}-{suffixes}-out{dtype}")
    operands = random_operands(problem)
    exact = convolve(problem, operands)
    tile = {"tile_m": 64, "tile_n": 96, "warpgroups": 1, "swapped": swapped, "split_fill_percent": 0}
    for name, result in results(runner, problem, operands, **tile):
        assert (verdict := compare(problem, operands, result, exact)), f"{name}: {verdict}"


@pytest.mark.parametrize("name", ["t4", "a100", "rtx4090", "h100"])
@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_nvrtc_compiles_the_first_choice_for_each_generation(name, dtype):
    pytest.importorskip("cuda.bindings.nvrtc")
    key = f"fwd-{dtype}-NHWC-n8-c64-k64-g1-i28x28-f3x3-p1x1-s1x1-d1x1-bias-scale-relu-out{dtype}"
    best = tuner.find(key, name)[0]
    has_tensor_cores = best.device.compute_capability >= {"fp8": 89, "int8": 80}[dtype]
    assert best.solver.startswith("igemm" if has_tensor_cores else "direct")
    for kernel in best.plan.kernels:
        assert compile_kernel(kernel, best.device.architecture)[0].startswith(b"\x7fELF")


# As (tile_m, tile_n, warpgroups, overlap), with each way of promoting fp8 sums in promotion.cuh.
PROMOTING_TILES = {
    "a piece ahead": (128, 128, 2, 0),
    "half a tile ahead": (128, 192, 2, 0),
    "ahead, in ping-pong": (128, 96, 1, 2),
    "alternating": (256, 128, 2, 0),
    "alone": (128, 128, 1, 2),
}


def promoting(tile, **more):
    solver = registry.all_solvers()["igemm-fwd-wgmma"]
    config = {name: values[0] for name, values in solver.parameters.items()} | {
        "depth_bytes": 128,
        "swapped": 1,
    }
    names = "tile_m", "tile_n", "warpgroups", "overlap"
    return solver, config | dict(zip(names, PROMOTING_TILES[tile], strict=True)) | more


@pytest.mark.parametrize("tile", PROMOTING_TILES)
def test_every_piece_is_promoted_once_whatever_the_number_of_steps(tile):
    solver, config = promoting(tile)
    for steps in (1, 2, 3, 4):
        problem = Problem.parse(f"fwd-fp8-NHWC-n1-c{128 * steps}-k144-g1-i20x20-{POINTWISE}-outbf16")
        check(solver, problem, replace(H100, sm_count=1), config)


@pytest.mark.parametrize("tile", PROMOTING_TILES)
def test_ptxas_leaves_fp8_wgmmas_running_side_by_side(tile):
    pytest.importorskip("cuda.bindings.nvrtc")
    solver, config = promoting(tile, shares_taps=1, depth_bytes=64)
    problem = Problem.parse("fwd-fp8-NHWC-n8-c256-k256-g1-i28x28-f3x3-p1x1-s1x1-d1x1-scale-outfp8")
    (kernel,) = solver.plan(problem, H100, config).kernels
    assert "wgmma." not in compile_kernel(kernel, H100.architecture)[1]


def test_an_int8_sum_is_exact_up_to_the_limit_and_refused_past_it():
    values = np.full((1, 131_072, 1, 1), -128, np.int8)
    assert tuner.conv_forward(values[:, 1:], values[:, 1:]).item() == 131_071 * 128**2
    for shape in values.shape, (1, 2048, 8, 8):
        with pytest.raises(ValueError, match="int8 sum of 131,072"):
            tuner.conv_forward(values.reshape(shape), values.reshape(shape))
