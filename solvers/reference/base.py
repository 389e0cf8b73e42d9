"""What an operation declares so that its results can be checked. Operands go by name, as NumPy arrays."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from random import Random
from typing import Any, ClassVar, Generic

import ml_dtypes
import numpy as np

from solvers.dtypes import TYPES
from solvers.plan import Plan
from solvers.problem import Problem
from solvers.reference.tolerance import CHUNK_ELEMENTS, Comparison, Tolerance
from solvers.solver import P

NUMPY_DTYPES: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, dtype.library_name, dtype.library_name))
    for name, dtype in TYPES.items()
}
SMALL_ELEMENTS = 2**16  # in the largest operand of a problem that the emulator runs quickly

REFERENCES: dict[str, type["Reference[Any]"]] = {}  # by operation. Defining a subclass adds it


class Reference(ABC, Generic[P]):
    """One problem's test values, exact results and tolerances. It shares no arithmetic with any solver."""

    operation: ClassVar[str]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        REFERENCES.setdefault(cls.operation, cls)

    def __init__(self, problem: P) -> None:
        self.problem = problem

    @staticmethod
    @abstractmethod
    def random_problem(chance: Random, max_elements: int = SMALL_ELEMENTS) -> P:
        """A problem that leans on the edges where kernels go wrong."""

    def value_range(self, operand: str) -> tuple[float, float]:
        """The test values of an input or an updated operand are uniform in [low, high)."""
        return -1.0, 1.0

    @abstractmethod
    def exact(self, operands: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """Each of `problem.written` in float64. `operands` stay as they are, and may also hold scalars."""

    @abstractmethod
    def gpu_plan(self) -> Plan:
        """The same at full size on a GPU, with the scalars' defaults. It may have a workspace.

        It reads the inputs and the updated operands. Each of `problem.written` goes to the buffer
        `exact_buffer(name)`, with the operand's strides, rounded once to fp32 (an int32 one stays int32).
        """

    @abstractmethod
    def tolerance(self, name: str, operands: Mapping[str, np.ndarray] | None = None) -> Tolerance:
        """For one of `problem.written`, given these operands or else the test values."""


def reference_of(problem: Problem) -> Reference[Any]:
    return REFERENCES[problem.operation](problem)


def exact_buffer(name: str) -> str:
    return f"exact_{name}"


def dense_array(problem: Problem, operand: str, buffer: Any = None) -> np.ndarray:
    """An operand in the problem's layout, uninitialised or over the bytes of `buffer`."""
    dtype = NUMPY_DTYPES[problem.operand_dtype(operand)]
    strides = [stride * dtype.itemsize for stride in problem.strides(operand)]
    return np.ndarray(problem.shape(operand), dtype, buffer, strides=strides)


def random_operands(problem: Problem, seed: int = 0) -> dict[str, np.ndarray]:
    """Seeded test values for every operand that the problem reads."""
    generator, operands = np.random.default_rng(seed), {}
    for name in (*problem.inputs, *problem.updated):
        dtype, (low, high) = problem.operand_dtype(name), reference_of(problem).value_range(name)
        values = np.empty(problem.elements(name), NUMPY_DTYPES[dtype])
        for start in range(0, values.size, CHUNK_ELEMENTS):
            chunk = values[start : start + CHUNK_ELEMENTS]
            drawn = generator.uniform(low, high, chunk.size)
            chunk[:] = np.floor(drawn) if TYPES[dtype].is_integer else drawn
        operands[name] = dense_array(problem, name, values.view(np.uint8))
    return operands


def compare(
    problem: Problem, operands: Mapping[str, Any], values: Any, exact: Any, name: str | None = None
) -> Comparison:
    """Hold one written operand, by default the main result, to its exact values. All must be finite."""

    def on_host(array: Any) -> Any:
        return array.get(order="A") if hasattr(array, "get") else array  # from CuPy

    read = {operand: on_host(operands[operand]) for operand in (*problem.inputs, *problem.updated)}
    tolerance = reference_of(problem).tolerance(name or problem.result, read)
    return tolerance.compare(on_host(values), on_host(exact))
