"""Configs of the Hopper loop that a test spells out, and the rules that hold for one config only."""

import pytest

from solvers.igemm.solver import FAMILIES
from solvers.igemm.tiles import Misfit
from solvers.problem import Problem
from solvers.registry import all_solvers
from tests.emulator import H100


def hopper_config(problem, **choices):
    """The problem's solver, and a config whose other parameters have their first values."""
    solver = all_solvers()[f"{FAMILIES[problem.direction]}-wgmma"]
    return solver, {name: values[0] for name, values in solver.parameters.items()} | choices


def check_config_rule(solver_and_config, key, reason, old, accepted, refused):
    """With `old` replaced in the key, the config fits one problem, and gives the reason for the other."""
    good, bad = (Problem.parse(key.replace(old, new)) for new in (accepted, refused))
    solver, config = solver_and_config(good)
    assert solver.is_valid(good, H100, config)
    solver, config = solver_and_config(bad)
    with pytest.raises(Misfit, match=reason):
        solver.tiling(bad, H100, config)
