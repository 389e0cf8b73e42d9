"""Stands in for cuBLASLt: runs a CublasGemm's description with NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from solvers.cpu.gemm import matrix_view
from solvers.reference import NUMPY_DTYPES


def run_gemm(call: Any, buffers: Mapping[str, np.ndarray]) -> None:
    """`buffers` holds each buffer's bytes by name."""
    gemm = call.gemm

    def view(matrix: Any, dtype: str, buffer: str | None = None) -> np.ndarray:
        return matrix_view(matrix, gemm.batches, buffers[buffer or matrix.buffer].view(NUMPY_DTYPES[dtype]))

    assert not gemm.result.row_major
    if call.workspace_bytes:
        assert call.workspace.offset_bytes % 256 == 0
        scratch = buffers[call.workspace.buffer][call.workspace.offset_bytes :][: call.workspace_bytes]
        assert scratch.size == call.workspace_bytes
    sums = view(gemm.a, call.dtype).astype(np.float64) @ view(gemm.b, call.dtype).astype(np.float64)
    if call.residual:
        sums += view(gemm.result, call.result_dtype, "residual").astype(np.float64)
    if call.bias:
        bias = buffers["bias"].view(NUMPY_DTYPES[call.result_dtype])
        sums += bias.astype(np.float64).reshape(gemm.a.rows, 1)
    view(gemm.result, call.result_dtype)[...] = np.maximum(sums, 0) if call.relu else sums
    if call.workspace_bytes:
        scratch[:4096] = 0xFF  # shows if the result overlaps the library's workspace
