"""The contract of every solver: wherever it applies, each valid config gives the right result."""

import itertools
import re
from collections.abc import Iterable

from solvers.cuda.compiler import CompileError, nvrtc_version
from solvers.cuda.driver import probe_device
from solvers.device import CPU, Device
from solvers.problem import Problem, as_problem
from solvers.solver import Solver, offer
from tuner import settings
from tuner.contract.cases import Case, applicable_problems, sampled_cases
from tuner.contract.emulator import check, emulated_device
from tuner.contract.rules import Rule, check_rules
from tuner.tuning.measure import measure

__all__ = ["Rule", "check_rules", "check_solver"]

_FAILURES_SHOWN = 10


def check_solver(
    solver: Solver,
    *,
    gpu: int | None = None,
    emulate: Device | str | None = None,
    problems: int | Problem | str | Iterable[Problem | str] = 50,
    configs_per_problem: int = 3,
    seed: int = 0,
) -> int:
    """Hold a solver to the float64 reference, on the CPU, on the GPU with this number, or on an emulated one.

    `problems` is a count of random ones that the solver accepts, or your own. Each runs with its default
    config and sampled ones. Gives the number of runs, or raises AssertionError with those that failed.
    """
    if emulate is not None and gpu is not None:
        raise ValueError("give either gpu or emulate, not both")
    device = emulated_device(emulate or CPU) if gpu is None else probe_device(gpu)
    if isinstance(problems, int):
        problems = itertools.islice(applicable_problems(solver, device, seed), problems)
    cases: list[Case] = []
    for problem in map(as_problem, [problems] if isinstance(problems, Problem | str) else problems):
        if not (applicability := offer(solver, problem, device)):
            raise AssertionError(f"{solver.name} refuses {problem}: {applicability.reason}")
        cases += sampled_cases(solver, problem, device, configs_per_problem, seed)
    if not cases:
        raise AssertionError(f"nothing to check: {solver.name} accepts none of the problems on {device.name}")
    if emulate:
        for case in cases:
            check(case.solver, case.problem, device, case.config, seed)
        _compile(cases, device)
        return len(cases)
    failures = [
        f"{trial.outcome}: {case}: {trial.detail}"
        for case, trial in zip(cases, measure(cases, gpu, timed=False), strict=True)
        if trial.outcome != "ok"
    ]
    if failures:
        heading = f"{len(failures)} of {len(cases)} runs failed"
        raise AssertionError("\n".join([heading, *failures[:_FAILURES_SHOWN]]))
    return len(cases)


def _compile(cases: list[Case], device: Device) -> None:
    """g++ takes much that NVRTC refuses, such as a system header."""
    try:
        nvrtc_version()
    except (ImportError, RuntimeError):
        settings.log.warning("only g++ has compiled these kernels: install convtune's nvrtc extra for NVRTC")
        return
    for case in cases:
        for kernel in case.solver.plan(case.problem, device, case.config).kernels:
            try:
                binary = settings.current().kernels.cubin(kernel, device.architecture)
            except CompileError as error:
                raise AssertionError(f"{error}\n{case}") from None
            symbol = rb"\.(text\.|entry )%b\b" % kernel.name.encode()  # in a cubin, or in PTX
            if not re.search(symbol, binary):
                raise AssertionError(f'{kernel.name} must be declared extern "C" __global__\n{case}')
