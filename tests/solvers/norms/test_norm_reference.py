"""The norms' reference agrees with PyTorch and with its kernel, and its tolerance catches small mistakes."""

from dataclasses import replace
from functools import partial
from random import Random

import numpy as np
import pytest

from solvers import Norm
from solvers.ops.conv import ACTIVATIONS
from solvers.reference import NormReference, compare, random_operands
from solvers.reference.base import exact_buffer
from tests.emulator import H100
from tuner.contract.emulator.launch import Buffer, run_launch

PROBLEMS = [NormReference.random_problem(Random(seed), 2**11) for seed in range(80)]
PROBLEMS += [
    Norm(direction="bwd", n=4, c=6, pixels=9, weight=True, bias=True, residual=True, activation=activation)
    for activation in ACTIVATIONS
]


def by_pytorch(torch, problem, tensors):
    """y, and the two statistics."""
    x, weight, bias = tensors["x"], tensors.get("weight"), tensors.get("bias")
    x = x + tensors["shift"][..., None] if problem.shift else x
    if problem.kind == "batch":
        running = [tensors.get(name) for name in ("running_mean", "running_variance")]
        y, *statistics = torch.native_batch_norm(x, weight, bias, *running, problem.training, 0.1, 1e-5)
    elif problem.kind == "group":
        y, *statistics = torch.native_group_norm(x, weight, bias, *x.shape, problem.groups, 1e-5)
    else:
        y, statistics = torch.nn.functional.normalize(x, dim=1, eps=1e-5), []
        y = y * (1 if weight is None else weight[:, None]) + (0 if bias is None else bias[:, None])
    functions = vars(torch.nn.functional) | {
        "gelu_tanh": partial(torch.nn.functional.gelu, approximate="tanh")
    }
    y = y + tensors.get("residual", 0)
    return functions[problem.activation](y) if problem.activation else y, statistics


def test_the_reference_is_pytorchs_norm():
    torch = pytest.importorskip("torch")
    for problem in (problem for problem in PROBLEMS if problem.kind != "bias"):
        forward = replace(problem, direction="fwd", weight=True, bias=problem.bias or not problem.activation)
        problem = replace(problem, weight=True, bias=forward.bias)
        arrays = random_operands(problem) | random_operands(forward)
        tensors = {name: torch.tensor(array.astype(np.float64, order="C")) for name, array in arrays.items()}
        leaves = {
            name: tensors[name].requires_grad_()
            for name in ("x", "weight", "bias", "residual")
            if name in forward.inputs
        }
        y, statistics = by_pytorch(torch, forward, tensors)
        theirs = {"y": y} | {name: tensors[name] for name in forward.updated}
        if problem.training:
            theirs |= dict(zip(("mean", "inverse_deviation"), statistics, strict=False))
        theirs["affine"] = torch.stack([tensors["weight"], tensors.get("bias", 0 * tensors["weight"])])
        if problem.direction == "bwd":
            arrays |= {name: tensor.detach().numpy() for name, tensor in theirs.items()}
            gradients = torch.autograd.grad(y, list(leaves.values()), tensors["dy"])
            theirs = {f"d{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
        exact = NormReference(problem).exact(arrays)
        assert problem.result in theirs
        for name in theirs.keys() & exact.keys():  # an activation's input is rounded to fp32
            np.testing.assert_allclose(
                exact[name], theirs[name].detach(), 1e-5, 2e-5, err_msg=f"{name} of {problem}"
            )


def test_the_reference_kernel_agrees_with_the_reference_on_arrays():
    for problem in PROBLEMS:
        operands, reference = random_operands(problem), NormReference(problem)
        plan = reference.gpu_plan()
        sizes_bytes = {exact_buffer(name): 4 * problem.elements(name) for name in problem.written}
        sizes_bytes |= {name: array.nbytes for name, array in operands.items()} | {
            "workspace": plan.workspace_bytes
        }
        buffers = {name: Buffer(name, size, 16, name not in operands) for name, size in sizes_bytes.items()}
        for name, array in operands.items():
            buffers[name].bytes[:] = array.ravel("K").view(np.uint8)
        for launch in plan.steps:
            run_launch(launch, buffers, H100, 0, problem.scalars)
        for name, exact in reference.exact(operands).items():
            strides = [4 * step for step in problem.strides(name)]
            found = np.ndarray(exact.shape, np.float32, buffers[exact_buffer(name)].bytes, strides=strides)
            np.testing.assert_allclose(found, exact, 2e-7, 1e-8, err_msg=f"{name} of {problem}")


@pytest.mark.parametrize("direction", ["fwd", "bwd"])
def test_the_tolerance_sees_one_image_left_out_of_the_sums(direction):
    problem = Norm(
        direction=direction, n=200, c=8, pixels=25, weight=True, running=True, parameter_gradients=True
    )
    operands, short = random_operands(problem), replace(problem, n=199)
    exact = NormReference(problem).exact(operands)
    mistaken = NormReference(short).exact({name: array[:199] for name, array in operands.items()})
    for name, values in exact.items():
        assert compare(problem, operands, values.astype(np.float32), values, name)
        wrong = np.concatenate([mistaken[name], values[199:]])
        assert not compare(problem, operands, wrong, values, name), name
