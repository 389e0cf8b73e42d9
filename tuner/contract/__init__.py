"""The contract of every solver: wherever it applies, each valid config gives the right result."""

import itertools
from collections.abc import Iterable

from solvers.cuda.driver import probe_device
from solvers.device import CPU
from solvers.problem import Problem
from solvers.solver import Solver
from tuner.contract.cases import Case, applicable_problems, sampled_cases
from tuner.measure import measure

__all__ = ["check_solver"]

_FAILURES_SHOWN = 10


def check_solver(
    solver: Solver,
    *,
    gpu: int | None = None,
    problems: int | Iterable[Problem] = 50,
    configs_per_problem: int = 3,
    seed: int = 0,
) -> int:
    """Hold a solver to the float64 reference, on the CPU or on the GPU with this number.

    `problems` is a count of random ones that the solver accepts, or your own. Each runs with its default
    config and sampled ones. Gives the number of runs, or raises AssertionError with those that failed.
    """
    device = CPU if gpu is None else probe_device(gpu)
    if isinstance(problems, int):
        problems = itertools.islice(applicable_problems(solver, device, seed), problems)
    cases: list[Case] = []
    for problem in problems:
        if not (applicability := solver.is_applicable(problem, device)):
            raise AssertionError(f"{solver.name} refuses {problem}: {applicability.reason}")
        cases += sampled_cases(solver, problem, device, configs_per_problem, seed)
    if not cases:
        raise AssertionError(f"nothing to check: {solver.name} accepts none of the problems on {device.name}")
    failures = [
        f"{trial.outcome}: {case}: {trial.detail}"
        for case, trial in zip(cases, measure(cases, gpu, timed=False), strict=True)
        if trial.outcome != "ok"
    ]
    if failures:
        raise AssertionError(
            "\n".join([f"{len(failures)} of {len(cases)} runs failed", *failures[:_FAILURES_SHOWN]])
        )
    return len(cases)
