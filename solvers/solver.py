"""The interface that every solver implements."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from solvers.device import Device
from solvers.plan import Plan
from solvers.problem import Problem

Config = Mapping[str, int]
P = TypeVar("P", bound=Problem)


@dataclass(frozen=True)
class Applicability:
    """True if the solver promises a right result. A refusal says why."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


APPLICABLE = Applicability()


def refuse(reason: str) -> Applicability:
    return Applicability(reason)


class Solver(ABC, Generic[P]):
    """One way to compute one operation. It keeps no state, and only `candidates` may use the GPU."""

    name: str
    operation: ClassVar[str] = "conv"  # it is offered no other operation's problems
    # Raised when stored configs or times no longer describe the solver: its records are then outdated.
    version: ClassVar[int] = 1
    # Each tunable parameter's values, ordered so that neighbours behave alike.
    parameters: ClassVar[Mapping[str, tuple[int, ...]]] = {}
    # For each parameter that was added later, the value that behaves as the solver did without it.
    # Older records get these, and so keep serving.
    defaults: ClassVar[Mapping[str, int]] = {}
    # Those of `Problem.features` that it computes or refuses. It is never offered the others.
    understands: ClassVar[Collection[str]] = ()

    @abstractmethod
    def is_applicable(self, problem: P, device: Device) -> Applicability:
        """Promise that `configs` is not empty, and that every valid config gives the right result."""

    @abstractmethod
    def cost_us(self, problem: P, device: Device, config: Config) -> float:
        """A rough time that ranks configs and solvers. It is never reported as a measurement."""

    @abstractmethod
    def plan(self, problem: P, device: Device, config: Config) -> Plan:
        """The steps and the workspace for a valid config."""

    def floor_us(self, problem: P, device: Device) -> float:
        """The least time for its kind of kernel. An untuned problem near that is not left to PyTorch."""
        return problem.floor_us(device)

    def plan_for_any_size(self, problem: P, device: Device, config: Config) -> Plan:
        """For a layer whose sizes keep changing: a plan whose kernels also serve its other sizes, at some
        cost in speed. It is `plan` unless that compiles in something about the sizes."""
        return self.plan(problem, device, config)

    def is_valid(self, problem: P, device: Device, config: Config) -> bool:
        """Whether these declared values work together on a problem that the solver applies to."""
        return True

    def accepts(self, problem: P, device: Device, config: object) -> bool:
        """Whether a config from anywhere, such as a database, is declared and valid."""
        return (
            isinstance(config, Mapping)
            and config.keys() == self.parameters.keys()
            and all(type(config[name]) is int and config[name] in self.parameters[name] for name in config)
            and self.is_valid(problem, device, config)
        )

    def configs(self, problem: P, device: Device) -> list[Config]:
        """The valid configs that are worth trying."""
        points = itertools.product(*self.parameters.values())
        every = (dict(zip(self.parameters, point, strict=True)) for point in points)
        return [config for config in every if self.is_valid(problem, device, config)]

    def candidates(self, problem: P, device: Device) -> list[Config]:
        """What a search tries, best-ranked first. It runs with the device present and current."""
        return self.ranked(problem, device, self.configs(problem, device))

    def ranked(self, problem: P, device: Device, configs: Iterable[Config]) -> list[Config]:
        return sorted(configs, key=lambda config: self.cost_us(problem, device, config))

    def default_config(self, problem: P, device: Device) -> Config:
        return self.ranked(problem, device, self.configs(problem, device))[0]

    def workspace_bytes(self, problem: P, device: Device, config: Config) -> int:
        return self.plan(problem, device, config).workspace_bytes


def offer(solver: Solver, problem: Problem, device: Device) -> Applicability:
    """The solver's answer, unless the problem has something that the solver does not say it supports."""
    if problem.operation != solver.operation:
        return refuse(f"computes the operation {solver.operation}")
    if unknown := problem.features.difference(solver.understands):
        return refuse(f"does not list {' or '.join(sorted(unknown))} in `understands`")
    return type(solver).is_applicable(solver, problem, device)
