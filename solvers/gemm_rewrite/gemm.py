"""A pointwise convolution as a batched GEMM, in plain data."""

import math
from dataclasses import dataclass

from solvers.problem import Problem


@dataclass(frozen=True)
class Matrix:
    """A batch of matrices at the start of a buffer. Distances count elements."""

    buffer: str
    rows: int
    columns: int
    row_major: bool = False
    batch_step: int = 0

    @property
    def steps(self) -> tuple[int, int, int]:
        """To the next matrix, row and column."""
        return (self.batch_step, self.columns, 1) if self.row_major else (self.batch_step, 1, self.rows)


@dataclass(frozen=True)
class Gemm:
    """result = a b, `batches` times. The result is column-major.

    In bwd-weights each batch gives a partial sum of w, and the caller adds them up.
    """

    a: Matrix
    b: Matrix
    result: Matrix
    batches: int = 1


def rows_are_channels(problem: Problem) -> bool:
    """Whether the channels of x and y are contiguous."""
    return problem.channels_last or math.prod(problem.input) == 1


def as_gemm(problem: Problem, splits: int = 1) -> Gemm:
    """`splits` divides the pixels of a channels-last bwd-weights into batches."""
    c, k = problem.c, problem.k
    last = rows_are_channels(problem)
    batches = splits if last else problem.n
    pixels = problem.n * math.prod(problem.input) // batches

    def image(name: str, channels: int, transposed: bool = False) -> Matrix:
        """(channels, pixels) or its transpose."""
        shape = (pixels, channels) if transposed else (channels, pixels)
        return Matrix(name, *shape, row_major=last == transposed, batch_step=channels * pixels)

    k_by_c, c_by_k = Matrix("w", k, c, row_major=True), Matrix("w", c, k)
    match problem.direction, last:
        case "fwd", True:
            return Gemm(k_by_c, image("x", c), image("y", k), batches)
        case "fwd", False:
            return Gemm(image("x", c, True), c_by_k, image("y", k, True), batches)
        case "bwd-data", True:
            return Gemm(c_by_k, image("y", k), image("x", c), batches)
        case "bwd-data", False:
            return Gemm(image("y", k, True), k_by_c, image("x", c, True), batches)
    return Gemm(image("x", c), image("y", k, True), Matrix("w", c, k, batch_step=c * k), batches)
