"""An operation that the packages know nothing of: two results, an updated operand and a scalar."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

from solvers import APPLICABLE, HostCall, Kernel, Launch, Plan, Pointer, Problem, Solver
from solvers.plan import Scalar, ceil_div
from solvers.reference import Reference, Tolerance
from solvers.reference.base import exact_buffer

MISTAKES = ("none", "no sums", "no update")


@dataclass(frozen=True, kw_only=True, eq=False)
class Tally(Problem):
    """y = gain * x, sums = the sums of x's rows, and total += sums."""

    operation = "tally"
    key_prefixes = ("tally-",)
    buffers = ("workspace", "total", "sums", "y", "x")
    scalars: ClassVar = {"gain": 3.0}
    dtype, inputs, results, updated = "fp32", ("x",), ("y", "sums"), ("total",)

    rows: int
    columns: int

    @property
    def key(self):
        return f"tally-{self.rows}-{self.columns}"

    @classmethod
    def from_key(cls, key):
        _, rows, columns = key.split("-")
        return cls(rows=int(rows), columns=int(columns))

    def shape(self, operand):
        return (self.rows, self.columns) if operand in ("x", "y") else (self.rows,)


def _launch(problem, threads, **written):
    params = {"x": Pointer("x"), "old_total": Pointer("total"), "gain": Scalar("gain"), **written}
    params |= {"rows": problem.rows, "columns": problem.columns}
    kernel = Kernel.of(Path(__file__).with_suffix(".cu"), dtype=0)
    return Plan((Launch(kernel, (ceil_div(problem.rows, threads), 1, 1), threads, params),))


class TallyReference(Reference):
    operation = "tally"

    @staticmethod
    def random_problem(chance, max_elements=0):
        return Tally(rows=chance.randint(1, 70), columns=chance.randint(1, 9))

    def value_range(self, operand):
        return (5, 7) if operand == "total" else (-1, 1)

    def exact(self, operands):
        x = operands["x"].astype(np.float64)
        return {"y": operands.get("gain", 3.0) * x, "sums": x.sum(1), "total": operands["total"] + x.sum(1)}

    def gpu_plan(self):
        return _launch(
            self.problem, 32, **{name: Pointer(exact_buffer(name)) for name in self.problem.written}
        )

    def tolerance(self, name, operands=None):
        return Tolerance(norm=1e-6, relative=1e-6, absolute=1e-5, least_norm=4)


def _on_cpu(mistake, arrays):
    arrays["y"][...] = arrays["gain"] * arrays["x"]
    if mistake != "no sums":
        arrays["sums"][...] = arrays["x"].sum(1)
    if mistake != "no update":
        arrays["total"] += arrays["x"].sum(1)


class TallySolver(Solver):
    name = operation = "tally"

    def __init__(self, *mistakes):
        self.parameters = {"threads": (32, 64), "mistake": tuple(map(MISTAKES.index, mistakes))}

    def is_applicable(self, problem, device):
        return APPLICABLE

    def cost_us(self, problem, device, config):
        return 2 * problem.floor_us(device) + config["threads"] / 1000

    def plan(self, problem, device, config):
        mistake = MISTAKES[config["mistake"]]
        if not device.is_gpu:
            return Plan((HostCall(partial(_on_cpu, mistake)),))
        sums = None if mistake == "no sums" else Pointer("sums")
        total = None if mistake == "no update" else Pointer("total")
        return _launch(problem, config["threads"], y=Pointer("y"), sums=sums, total=total)
