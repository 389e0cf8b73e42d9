"""Problems as named fields: the rows of `problems --json`, and of a CSV file."""

from typing import Any

from solvers.problem import Problem

_SCALARS = ("direction", "dtype", "layout", "n", "c", "k", "groups")
_AXES = ("input", "filter", "pad", "stride", "dilation", "output")
_EXTRAS = ("bias", "residual", "activation", "tf32", "deterministic", "alignment_bytes")


def problem_record(problem: Problem, count: int) -> dict[str, Any]:
    return {
        "key": problem.key,
        "count": count,
        **{name: getattr(problem, name) for name in _SCALARS},
        **{name: list(getattr(problem, name)[-problem.rank :]) for name in _AXES},
        **{name: getattr(problem, name) for name in _EXTRAS},
    }
