"""The distinct problems of some workloads, counted, with what could not be read."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

from solvers.buffers import OPTIONAL_OPERANDS
from solvers.commands import Command, describe
from solvers.device import NAMED_DEVICES
from solvers.ops.conv import ACTIVATIONS, LATE_STEPS, Conv
from solvers.problem import OPERATIONS, Problem

MAX_PROBLEMS = 1_000_000


class LimitError(Exception):
    """The input is past a limit, so none of it is used."""


class Reading(NamedTuple):
    """The problems of a line or a row, and remarks on what was not taken as written."""

    problems: Sequence[Problem] = ()
    notes: Sequence[str] = ()
    calls: int = 1
    skipped: str = ""  # what the line holds instead


@lru_cache(maxsize=2**16)  # logs repeat themselves
def read_command(command: Command) -> Reading:
    if not command.is_layer:
        return Reading(skipped=command.operation[:40])
    directions, notes, operation = describe(command)
    return Reading([OPERATIONS[operation](**fields) for fields in directions], notes)


read_key = lru_cache(maxsize=2**16)(Problem.from_key)


@dataclass
class Workload:
    counts: Counter[Problem] = field(default_factory=Counter)
    # Each says where and why, as "file:line: cause".
    errors: list[str] = field(default_factory=list)
    # Remarks on input that was read, each with the first place that it applies to.
    notes: dict[str, str] = field(default_factory=dict)
    # Lines of other operations, by operation.
    skipped: Counter[str] = field(default_factory=Counter)

    @property
    def problems(self) -> list[Problem]:
        """What costs most comes first: the count times the roofline time."""
        return [problem for problem, _ in self.counted]

    @property
    def counted(self) -> list[tuple[Problem, int]]:
        return sorted(self.counts.items(), key=lambda item: -item[1] * _roofline_us(item[0]))

    def add(self, place: str, problems: Iterable[Problem], notes: Iterable[str] = (), count: int = 1) -> None:
        for problem in problems:
            self.counts[problem] = self.counts.get(problem, 0) + count
        if len(self.counts) > MAX_PROBLEMS:
            raise LimitError(f"{place}: there are more than {MAX_PROBLEMS:,} distinct problems")
        for note in notes:
            self.notes.setdefault(note, place)

    def take(self, place: str, *readings: Reading) -> None:
        for problems, notes, count, skipped in readings:
            self.add(place, problems, notes, count)
            if skipped:
                self.skipped[skipped] += count

    def reject(self, place: str, cause: object) -> None:
        self.errors.append(f"{place}: {cause}")

    def fuse(self, epilogue: str) -> None:
        """Keep the forward convolutions, and give them an epilogue such as "bias,residual,relu"."""
        parts = [part.strip().lower() for part in epilogue.split(",")]
        activations = [part for part in parts if part not in OPTIONAL_OPERANDS]
        if len(activations) > 1 or not set(activations) <= set(ACTIVATIONS):
            raise ValueError(
                f"--fused takes scale, bias, residual and one of {', '.join(ACTIVATIONS)}, not {epilogue!r}"
            )
        fields: dict[str, Any] = {name: name in parts for name in (*OPTIONAL_OPERANDS, *LATE_STEPS)}
        fields["activation"] = next(iter(activations), None)
        others = [p for p in self.counts if (p.operation, p.direction) != ("conv", "fwd")]
        if len(others) == len(self.counts):
            raise ValueError("--fused needs forward convolutions, and there are none")
        for problem in others:
            del self.counts[problem]
        if others:
            self.notes[f"left out {len(others)} backward problem(s) or norm(s)"] = "--fused"
        self.change_convolutions(**fields)

    def change_convolutions(self, **fields: Any) -> None:
        before, self.counts = self.counts, Counter()
        for problem, count in before.items():
            self.counts[replace(problem, **fields) if isinstance(problem, Conv) else problem] += count


def _roofline_us(problem: Problem) -> float:
    """On one fixed GPU, so that the order is the same on every machine."""
    device = NAMED_DEVICES["h100"]
    flops_per_us = device.tensor_flops_per_us * 2 / problem.element_bytes
    return max(problem.flops / flops_per_us, problem.total_bytes / device.bytes_per_us)
