"""Picks a few cases that between them reach as many of a solver's paths as they can."""

import itertools
import math

from solvers.reference.base import SMALL_ELEMENTS
from tuner.contract.cases import applicable_problems, sampled_cases

_CONFIGS_PER_PROBLEM = 4


def _traits(problem):
    if problem.operation == "norm":  # its other traits are macros
        return {name: getattr(problem, name) for name in ("kind", "layout", "training", "weight", "running")}
    axes = list(zip(problem.filter, problem.stride, problem.dilation, strict=True))
    return {
        "direction": problem.direction,
        "type": "tf32" if problem.tf32 else problem.dtype,
        "layout": problem.layout,
        "grouped": problem.groups > 1,
        "whole vectors": problem.c % 8 == problem.k % 8 == 0,
        "aligned": problem.alignment_bytes == 16,
        "window": (problem.taps > 1, any(problem.pad), max(problem.stride) > 1),
        "empty phase": any(
            stride > taps or math.gcd(stride, dilation) > 1 for taps, stride, dilation in axes
        ),
        "epilogue": problem.has_epilogue,
        "deterministic": problem.deterministic,
    }


def _features(case, device):
    kernels = case.solver.plan(case.problem, device, case.config).kernels
    return {
        *_traits(case.problem).items(),
        *case.config.items(),
        *((kernel.name, "runs") for kernel in kernels),
        *((kernel.name, constant) for kernel in kernels for constant in kernel.constants),
    }


def covering_cases(solver, device, count, problems=100, max_elements=SMALL_ELEMENTS):
    """Out of random cases, each next one adds the most new kernels, then values, then pairs of values.

    Values are those of the problem's traits, the config and the kernels' macros.
    """
    pool = []
    for problem in itertools.islice(applicable_problems(solver, device, max_elements=max_elements), problems):
        for case in sampled_cases(solver, problem, device, _CONFIGS_PER_PROBLEM):
            values = set(map(repr, _features(case, device)))
            kernels = {value for value in values if value.endswith("'runs')")}
            pool.append((case, kernels, values, set(map(hash, itertools.combinations(sorted(values), 2)))))
    chosen = []
    while pool and len(chosen) < count:
        case, *reached = max(pool, key=lambda entry: tuple(map(len, entry[1:])))
        chosen.append(case)
        reached = [set(part) for part in reached]
        for _, *parts in pool:
            for part, done in zip(parts, reached, strict=True):
                part -= done
        pool = [entry for entry in pool if entry[-1]]
    return chosen
