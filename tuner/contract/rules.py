"""A solver's rule table, which holds each condition of `is_applicable` to its exact edge."""

from collections.abc import Iterable
from dataclasses import dataclass

from solvers.device import Device
from solvers.problem import Problem, as_problem
from solvers.solver import Solver
from tuner.contract.emulator import check, emulated_device

_MAX_EMULATED_FLOPS = 2 * 10**8
_MAX_EMULATED_BYTES = 2**23


@dataclass(frozen=True)
class Rule:
    """The last problem that a condition accepts, and the first that it refuses."""

    reason: str  # words that the refusal holds
    accepted: Problem | str
    refused: Problem | str
    device: Device | str = "h100"
    refused_device: Device | str | None = None  # for a condition on the device

    def __str__(self) -> str:
        return self.reason


def check_rules(solver: Solver, rules: Iterable[Rule]) -> None:
    """Raise AssertionError at the first rule that is broken. Accepted problems are run, if they are small."""
    if not (rules := list(rules)):
        raise AssertionError("nothing to check: there are no rules")
    for rule in rules:
        refused, accepted = as_problem(rule.refused), as_problem(rule.accepted)
        refusal = solver.is_applicable(refused, emulated_device(rule.refused_device or rule.device))
        if refusal or rule.reason not in str(refusal.reason):
            answer = "accepts it" if refusal else f"says {refusal.reason!r}"
            raise AssertionError(f"{solver.name} should refuse {refused} with {rule.reason!r}, and {answer}")
        is_small = accepted.flops <= _MAX_EMULATED_FLOPS and accepted.total_bytes <= _MAX_EMULATED_BYTES
        check(solver, accepted, emulated_device(rule.device), plan_only=not is_small)
