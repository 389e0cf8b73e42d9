"""One row of a solver's rule table: the last problem that a rule accepts, and the first that it refuses."""

from dataclasses import dataclass

from solvers.device import Device
from solvers.problem import Problem
from tests.emulator import H100, check

_MAX_EMULATED_FLOPS = 2 * 10**8
_MAX_EMULATED_BYTES = 2**23


@dataclass(frozen=True)
class Rule:
    reason: str  # words that the refusal holds
    accepted: str
    refused: str
    device: Device = H100
    refused_device: Device | None = None

    def __str__(self):
        return self.reason


def check_rule(solver, rule):
    """The accepted problem is run too, unless it is too large to emulate."""
    refusal = solver.is_applicable(Problem.parse(rule.refused), rule.refused_device or rule.device)
    assert not refusal, f"{solver.name} accepts {rule.refused}"
    assert rule.reason in refusal.reason
    problem = Problem.parse(rule.accepted)
    applicability = solver.is_applicable(problem, rule.device)
    assert applicability, f"{solver.name} refuses {problem}: {applicability.reason}"
    if problem.flops <= _MAX_EMULATED_FLOPS and problem.total_bytes <= _MAX_EMULATED_BYTES:
        check(solver, problem, rule.device)
    else:
        assert solver.plan(problem, rule.device, solver.default_config(problem, rule.device)).steps
