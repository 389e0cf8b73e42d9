"""What problems have gained since the first release, which older plug-ins and records know nothing of."""

import contextlib
from dataclasses import replace

from solvers.problem import ACTIVATIONS, DTYPES, Problem

_FIRST_ACTIVATIONS = (None, "relu", "relu6", "silu", "gelu")
_FIRST_DTYPES = ("fp32", "fp16", "bf16", "int8")
LATER_FEATURES = frozenset(
    {"scale", "out_dtype", "transposed_epilogue", *DTYPES, *ACTIVATIONS}
    - {*_FIRST_DTYPES, *_FIRST_ACTIVATIONS}
)


def later_features(problem: Problem) -> set[str]:
    """By the names that a solver lists in `understands`."""
    features = {
        problem.dtype: problem.dtype not in _FIRST_DTYPES,
        "scale": problem.scale,
        "out_dtype": problem.out_dtype,
        str(problem.activation): problem.activation not in _FIRST_ACTIVATIONS,
        "transposed_epilogue": problem.direction == "bwd-data" and (problem.residual or problem.activation),
    }
    return {name for name, is_used in features.items() if is_used}


def plainer_problems(problem: Problem) -> list[Problem]:
    """The problems whose records serve one with a later epilogue that has none, nearest first.

    They differ only in work that is done once for each result, which seldom changes the best config.
    They include what the first release ran for the same layer, with its norm folded into a bias.
    """
    if problem.is_quantised or not later_features(problem):
        return []
    nearest = replace(problem, scale=False)
    if problem.direction == "bwd-data":
        nearest = replace(nearest, residual=False, activation=None)
    elif problem.activation not in _FIRST_ACTIVATIONS:
        nearest = replace(nearest, activation=None)
    with_bias = replace(nearest, bias=True, residual=False, activation=None)
    layers = [nearest, with_bias, replace(with_bias, bias=False)]
    if problem.direction == "fwd" and problem.is_padded_unevenly:  # PyTorch models padded these themselves
        axes = zip(problem.output, problem.stride, problem.filter, problem.dilation, strict=True)
        padded = tuple((size - 1) * stride + (taps - 1) * step + 1 for size, stride, taps, step in axes)
        with contextlib.suppress(ValueError):  # too large to exist
            layers += [replace(layer, input=padded, pad=(0, 0, 0)) for layer in layers]
    return list(dict.fromkeys(layers))
