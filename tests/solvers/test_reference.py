import dataclasses
import math
import random

import numpy as np
import pytest

from solvers.buffers import DIRECTIONS
from solvers.dtypes import DTYPES, TYPES
from solvers.ops.conv import ACTIVATIONS
from solvers.problem import Problem
from solvers.reference import NUMPY_DTYPES, compare, conv, convolve, random_operands


def random_problem(seed):
    draw = random.Random(seed)
    rank, groups = draw.randint(1, 3), draw.choice([1, 1, 2, 3])

    def axes(low, high):
        return tuple(draw.randint(low, high) for _ in range(rank))

    dtype = draw.choice(DTYPES)
    is_quantised = TYPES[dtype].is_quantised
    direction = "fwd" if is_quantised else draw.choice(DIRECTIONS)
    fused = direction != "bwd-weights"
    scale = fused and draw.random() < 0.5
    out_dtype = draw.choice([None, "bf16", dtype]) if is_quantised else None
    is_integer = dtype == "int8" and not (scale or out_dtype)
    return Problem(
        direction=direction,
        dtype=dtype,
        channels_last=draw.random() < 0.5,
        n=draw.randint(1, 3),
        c=groups * draw.choice([1, 2, 9]),
        k=groups * draw.choice([1, 3, 10]),
        groups=groups,
        input=axes(1, 7),
        filter=axes(1, 3),
        pad=axes(0, 2),
        stride=axes(1, 4),
        dilation=axes(1, 2),
        output=axes(1, 4),
        bias=fused and draw.random() < 0.5,
        residual=fused and draw.random() < 0.5,
        scale=scale,
        activation=draw.choice([None, *ACTIVATIONS[: 2 if is_integer else None]]) if fused else None,
        out_dtype=out_dtype,
    )


def by_pytorch(problem, operands):
    torch = pytest.importorskip("torch")
    functions = torch.nn.functional
    tensors = {name: torch.from_numpy(array.astype(np.float64)) for name, array in operands.items()}
    tensors[problem.result] = torch.zeros(
        problem.shape(problem.result), dtype=torch.float64, requires_grad=True
    )
    padded = functions.pad(tensors["x"], [amount for pad in reversed(problem.pad) for amount in (pad, 17)])
    y = functions.conv3d(padded, tensors["w"], None, problem.stride, 0, problem.dilation, problem.groups)
    result = y[..., *map(slice, problem.output)]
    if problem.direction != "fwd":
        (result,) = torch.autograd.grad(result, tensors[problem.result], tensors["y"])
    if problem.scale:
        result = result * tensors["scale"].reshape(-1, 1, 1, 1)
    if problem.bias:
        result = result + tensors["bias"].reshape(-1, 1, 1, 1)
    if problem.residual:
        result = result + tensors["residual"]
    if problem.activation == "gelu_tanh":
        result = functions.gelu(result, approximate="tanh")
    elif problem.activation == "leaky_relu":
        result = functions.leaky_relu(result, float(np.float32(0.01)))
    elif problem.activation:
        result = getattr(functions, problem.activation)(result)
    ends = {"int8": (-128, 127), "fp8": (-448, 448)}.get(problem.result_dtype, (-math.inf, math.inf))
    return result.clamp(*ends).detach().numpy()


@pytest.mark.parametrize("chunk_elements", [2**22, 40])
def test_the_reference_agrees_with_pytorch(chunk_elements, monkeypatch):
    monkeypatch.setattr(conv, "CHUNK_ELEMENTS", chunk_elements)
    for problem in map(random_problem, range(100)):
        operands = random_operands(problem)
        wanted = by_pytorch(problem, operands)
        np.testing.assert_allclose(convolve(problem, operands), wanted, 0, 1e-12, err_msg=problem.key)


def test_a_sum_worked_out_on_paper():
    problem = Problem(n=1, c=1, k=1, input=(4,), filter=(2,), pad=(1,), stride=(2,))
    operands = {"x": np.array([[[[[1, 2, 3, 4]]]]]), "w": np.array([[[[[10, 1]]]]])}
    assert convolve(problem, operands).ravel().tolist() == [1, 23, 40]


def rounded(problem):
    operands = random_operands(problem)
    exact = convolve(problem, operands)
    whole = np.rint(exact) if TYPES[problem.result_dtype].is_integer else exact
    return operands, whole.astype(NUMPY_DTYPES[problem.result_dtype]), exact


def test_a_result_that_was_rounded_once_passes():
    for problem in map(random_problem, range(100)):
        assert compare(problem, *rounded(problem)), problem.key


LAYER = Problem(n=4, c=16, k=32, input=(28, 28), filter=(3, 3), pad=(1, 1))


@pytest.mark.parametrize(("dtype", "slip"), [("fp32", 1e-3), ("fp16", 0.05), ("bf16", 0.1), ("int8", 1)])
def test_one_wrong_element_fails_though_the_norm_hides_it(dtype, slip):
    problem = dataclasses.replace(LAYER, dtype=dtype)
    operands, result, exact = rounded(problem)
    result.flat[np.abs(exact).argmin()] += slip
    verdict = compare(problem, operands, result, exact)
    assert not verdict
    assert verdict.bad_elements == 1
    assert verdict.error <= verdict.limit or dtype == "int8"


def test_a_slight_error_everywhere_fails_by_its_norm():
    operands, result, exact = rounded(LAYER)
    verdict = compare(LAYER, operands, result * (1 + 3e-6), exact)
    assert not verdict
    assert (verdict.bad_elements, verdict.error) == (0, pytest.approx(3e-6, rel=0.05))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_value_that_is_not_finite_fails(value):
    operands, result, exact = rounded(LAYER)
    result.flat[5] = value
    verdict = compare(LAYER, operands, result, exact)
    assert (bool(verdict), verdict.error, verdict.bad_elements) == (False, math.inf, 1)
