"""Solvers that other packages offer through an entry point. A broken one costs a warning."""

import logging
import re
from collections.abc import Iterable
from functools import partial
from importlib.metadata import entry_points

from solvers.device import Device
from solvers.norm import with_norm
from solvers.ops.conv import Conv
from solvers.problem import Problem
from solvers.solver import Applicability, Solver, offer, refuse

ENTRY_POINT_GROUP = "convtune.solvers"
_NAME = re.compile(r"(?=.{1,64}$)[a-z0-9]+(-[a-z0-9]+)*")
_log = logging.getLogger("convtune")


def _applies_and_plans(solver: Solver, problem: Problem, device: Device) -> Applicability:
    try:
        if applicability := offer(solver, problem, device):
            config = solver.default_config(problem, device)
            solver.cost_us(problem, device, config)
            plan = solver.plan(problem, device, config)
            if isinstance(problem, Conv) and problem.scale and problem.bias:
                with_norm(plan, problem, {"mean": "fp32", "variance": "fp32"})
        return Applicability(applicability.reason)
    except Exception as error:
        _log.warning(
            "the plug-in %s fails on some problems, and is left out for those", solver.name, exc_info=True
        )
        return refuse(f"the plug-in raised {error!r}")


def _checked(solver: object, taken_names: Iterable[str]) -> Solver:
    if not isinstance(solver, Solver):
        raise TypeError(f"its entry point must name a subclass of solvers.Solver, and gave {solver!r}")
    if not _NAME.fullmatch(solver.name):
        raise ValueError(f"a name is up to 64 lower-case letters, digits and hyphens, not {solver.name!r}")
    if solver.name in taken_names:
        raise ValueError(f"there already is a solver called {solver.name}")
    if type(solver.version) is not int or solver.version < 1:
        raise ValueError(f"its version must be a positive integer, not {solver.version!r}")
    # Every call asks every solver, so a mistake in a plug-in must not stop calls that others can serve.
    vars(solver)["is_applicable"] = partial(_applies_and_plans, solver)
    return solver


def with_plugins(built_in: Iterable[Solver]) -> dict[str, Solver]:
    """These solvers and the installed ones, by name."""
    solvers = {solver.name: solver for solver in built_in}
    for entry_point in sorted(entry_points(group=ENTRY_POINT_GROUP), key=lambda point: point.name):
        try:
            solver = _checked(entry_point.load()(), solvers)
            solvers[solver.name] = solver
        except Exception as error:
            _log.warning("ignoring the plug-in %s (%s): %r", entry_point.name, entry_point.value, error)
    return solvers
