"""`gemm-rewrite` on the CPU: the same GEMM that cuBLASLt is given, run by NumPy."""

import numpy as np

from solvers.cpu.arithmetic import Arrays, sum_type
from solvers.gemm_rewrite.gemm import Gemm, Matrix
from solvers.ops.conv import Conv


def matrix_view(matrix: Matrix, batches: int, flat: np.ndarray) -> np.ndarray:
    """(batches, rows, columns) over a buffer's elements. NumPy checks that they lie inside it."""
    strides_bytes = [step * flat.itemsize for step in matrix.steps]
    return np.ndarray((batches, matrix.rows, matrix.columns), flat.dtype, flat, strides=strides_bytes)


def convolve_as_gemm(problem: Conv, gemm: Gemm, arrays: Arrays) -> np.ndarray:
    memory_order = (0, 2, 3, 4, 1) if problem.channels_last else (0, 1, 2, 3, 4)

    def transposed(matrix: Matrix) -> np.ndarray:
        dense = np.ascontiguousarray(arrays[matrix.buffer].transpose(memory_order), sum_type(problem))
        return matrix_view(matrix, gemm.batches, dense.reshape(-1)).mT

    # NumPy's results are row-major, so it computes the transpose.
    a, b = transposed(gemm.a), transposed(gemm.b)
    sums = np.tensordot(b, a, ((0, 2), (0, 1))) if problem.direction == "bwd-weights" else b @ a
    shape = problem.shape(problem.result)
    return sums.reshape([shape[axis] for axis in memory_order]).transpose(np.argsort(memory_order))
