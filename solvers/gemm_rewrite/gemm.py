"""A convolution whose windows are the rows or columns of a matrix, as a batched GEMM, in plain data."""

import math
from dataclasses import dataclass

from solvers.ops.conv import Conv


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


def windows_are_runs(problem: Conv) -> bool:
    """Whether the windows cut x's memory into equal runs, as those of a patch embedding may.

    From the contiguous axis outwards, a window takes whole axes, then a part of one, and then single pixels.
    """
    spatial = [*zip(problem.input, problem.filter, problem.output, problem.stride, strict=True)][::-1]
    channels = (problem.c, problem.c, 1, 1)
    is_whole = True
    axes = [channels, *spatial] if problem.channels_last else [*spatial, channels]
    for size, taps, positions, stride in axes:
        if taps * positions != size or (positions > 1 and stride != taps) or (taps > 1 and not is_whole):
            return False
        is_whole &= positions == 1
    return max(problem.dilation) == 1


def rows_are_channels(problem: Conv, name: str = "y") -> bool:
    """Whether the channels of x or y are contiguous. A window's taps count among those of x."""
    return problem.channels_last or math.prod(problem.output) == 1 or (name == "x" and problem.taps > 1)


def as_gemm(problem: Conv, splits: int = 1) -> Gemm:
    """`splits` divides the pixels of a channels-last bwd-weights into batches."""
    c, k = problem.c * problem.taps, problem.k
    batches = splits if rows_are_channels(problem) else problem.n
    pixels = problem.n * math.prod(problem.output) // batches

    def image(name: str, channels: int, transposed: bool = False) -> Matrix:
        """(channels, pixels) or its transpose."""
        shape = (pixels, channels) if transposed else (channels, pixels)
        row_major = rows_are_channels(problem, name) == transposed
        return Matrix(name, *shape, row_major=row_major, batch_step=channels * pixels)

    k_by_c, c_by_k = Matrix("w", k, c, row_major=True), Matrix("w", c, k)
    match problem.direction, rows_are_channels(problem, problem.result):
        case "fwd", True:
            return Gemm(k_by_c, image("x", c), image("y", k), batches)
        case "fwd", False:
            return Gemm(image("x", c, True), c_by_k, image("y", k, True), batches)
        case "bwd-data", True:
            return Gemm(c_by_k, image("y", k), image("x", c), batches)
        case "bwd-data", False:
            return Gemm(image("y", k, True), k_by_c, image("x", c, True), batches)
    return Gemm(image("x", c), image("y", k, True), Matrix("w", c, k, batch_step=c * k), batches)
