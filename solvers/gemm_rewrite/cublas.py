"""A GEMM as a cuBLASLt call. nvmath is imported only when one is bound."""

import ctypes
import math
import operator
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from solvers.buffers import BUFFERS
from solvers.cuda.driver import checked
from solvers.cuda.native import declarations, structs
from solvers.dtypes import ELEMENT_BYTES
from solvers.gemm_rewrite.gemm import Gemm, Matrix
from solvers.plan import LibraryCall, Pointer

# The attributes that name an algorithm: a config's parameter, and cuBLASLt's name for it.
ATTRIBUTES = {
    "algorithm": "ID",
    "tile": "TILE_ID",
    "stages": "STAGES_ID",
    "cluster": "CLUSTER_SHAPE_ID",
    "inner_shape": "INNER_SHAPE_ID",
    "split_k": "SPLITK_NUM",
    "swizzle": "CTA_SWIZZLING",
    "option": "CUSTOM_OPTION",
}
_ALGORITHMS_ASKED = 12
_DATA_TYPES = {"fp32": "32F", "fp16": "16F", "bf16": "16BF", "int8": "8I", "int32": "32I"}


@dataclass(frozen=True)
class CublasGemm(LibraryCall):
    """result = relu(a b + residual + bias), with the bias along the rows, and sums in fp32 or int32.

    `algorithm` holds the values of ATTRIBUTES. It runs only if this cuBLASLt offers it for this very GEMM,
    alignment and workspace. Otherwise the library's first choice does.
    """

    gemm: Gemm
    dtype: str
    result_dtype: str
    tf32: bool
    bias: bool
    residual: bool
    relu: bool
    alignment_bytes: int
    workspace: Pointer
    workspace_bytes: int
    algorithm: tuple[int, ...]

    def offered_algorithms(self) -> list[tuple[int, ...]]:
        """Best first, by the library's heuristic. The GPU must be current."""
        offers = _Descriptors(self).offers
        return list(dict.fromkeys(tuple(_attributes(offer)) for offer in offers))

    def bind(self) -> Any:
        return _Descriptors(self).step()


@cache
def _handle(ordinal: int) -> int:
    """One for each GPU, made while that GPU is current."""
    from nvmath.bindings import cublasLt

    return cublasLt.create()


@cache
def _functions() -> dict[str, int]:
    """From nvmath: a process may hold several copies of cuBLASLt, and the descriptors are of this one."""
    from nvmath.bindings._internal.cublasLt import _inspect_function_pointers

    found = _inspect_function_pointers()
    return {"matmul": found["__cublasLtMatmul"], "set_attribute": found["__cublasLtMatmulDescSetAttribute"]}


@cache
def _data_type(dtype: str) -> int:
    from nvmath import CudaDataType

    return int(CudaDataType[f"CUDA_R_{_DATA_TYPES[dtype]}"])


def _set(
    setter: Callable[..., None], dtype_of: Callable[[int], Any], target: int, values: dict[Any, int]
) -> None:
    for attribute, value in values.items():
        cell = np.array(value, dtype_of(attribute))
        setter(target, attribute, cell.ctypes.data, cell.nbytes)


def _get(getter: Callable[..., None], dtype_of: Callable[[int], Any], algorithm: int, attribute: int) -> int:
    cell, written_bytes = np.zeros((), dtype_of(attribute)), np.zeros((), np.uint64)
    getter(algorithm, attribute, cell.ctypes.data, cell.nbytes, written_bytes.ctypes.data)
    return int(cell)


def _attributes(algorithm: int) -> Iterator[int]:
    """The values of ATTRIBUTES, read as they are needed."""
    from nvmath.bindings import cublasLt as lt

    setting = (lt.matmul_algo_config_get_attribute, lt.get_matmul_algo_config_attribute_dtype)
    return (_get(*setting, algorithm, lt.MatmulAlgoConfigAttribute[name]) for name in ATTRIBUTES.values())


class _Descriptors:
    """cuBLASLt's objects for one call, which live as long as this does."""

    def __init__(self, call: CublasGemm) -> None:
        from cuda.bindings import driver
        from nvmath.bindings import cublasLt

        self._lt, self._call = cublasLt, call
        self._handle = _handle(int(checked(driver.cuCtxGetDevice())))
        gemm = call.gemm
        self._operation = self._describe_operation()
        self._a, self._b = self._describe(gemm.a, call.dtype), self._describe(gemm.b, call.dtype)
        self._result = self._describe(gemm.result, call.result_dtype)
        self.offers = self._ask_heuristic()
        if not self.offers:
            raise RuntimeError(f"cuBLASLt offers no algorithm for {gemm}")

    def _owned(self, descriptor: int, destroy: Callable[[int], None]) -> int:
        weakref.finalize(self, destroy, descriptor).atexit = False  # other threads may still be multiplying
        return descriptor

    def _describe_operation(self) -> int:
        from nvmath.bindings.cublas import ComputeType

        lt, call = self._lt, self._call
        compute = "32I" if call.dtype == "int8" else "32F_FAST_TF32" if call.tf32 else "32F"
        types = ComputeType[f"COMPUTE_{compute}"], _data_type("int32" if call.dtype == "int8" else "fp32")
        operation = self._owned(lt.matmul_desc_create(*types), lt.matmul_desc_destroy)
        names = lt.MatmulDescAttribute
        values = {
            names.TRANSA: int(call.gemm.a.row_major),
            names.TRANSB: int(call.gemm.b.row_major),
            names.EPILOGUE: (call.bias * lt.Epilogue.BIAS | call.relu * lt.Epilogue.RELU)
            or lt.Epilogue.DEFAULT,
        }
        if call.bias:
            values[names.BIAS_POINTER] = 4096 + call.alignment_bytes  # the heuristic only reads its alignment
        _set(lt.matmul_desc_set_attribute, lt.get_matmul_desc_attribute_dtype, operation, values)
        return operation

    def _describe(self, matrix: Matrix, dtype: str) -> int:
        """A row-major matrix is the transpose of a column-major one."""
        lt = self._lt
        rows, columns = (matrix.columns, matrix.rows) if matrix.row_major else (matrix.rows, matrix.columns)
        created = lt.matrix_layout_create(_data_type(dtype), rows, columns, rows)
        layout = self._owned(created, lt.matrix_layout_destroy)
        if (batches := self._call.gemm.batches) > 1:
            names = lt.MatrixLayoutAttribute
            values = {names.BATCH_COUNT: batches, names.STRIDED_BATCH_OFFSET: matrix.batch_step}
            _set(lt.matrix_layout_set_attribute, lt.get_matrix_layout_attribute_dtype, layout, values)
        return layout

    def _ask_heuristic(self) -> list[int]:
        """The address of each algorithm that keeps our promises, best first."""
        lt, call, gemm = self._lt, self._call, self._call.gemm

        def alignment_bytes(matrix: Matrix, dtype: str) -> int:
            """Of every column of every batch."""
            steps = (max(matrix.steps[1:]), matrix.batch_step)
            base_bytes = max(call.alignment_bytes, ELEMENT_BYTES[dtype])
            return math.gcd(base_bytes, *(step * ELEMENT_BYTES[dtype] for step in steps))

        preference = self._owned(lt.matmul_preference_create(), lt.matmul_preference_destroy)
        names = lt.MatmulPreferenceAttribute
        values = {
            names.MAX_WORKSPACE_BYTES: call.workspace_bytes,
            # The other schemes round partial sums to the result's type, or add them in no fixed order.
            names.REDUCTION_SCHEME_MASK: lt.ReductionScheme.COMPUTE_TYPE,
            names.MIN_ALIGNMENT_A_BYTES: alignment_bytes(gemm.a, call.dtype),
            names.MIN_ALIGNMENT_B_BYTES: alignment_bytes(gemm.b, call.dtype),
            names.MIN_ALIGNMENT_C_BYTES: alignment_bytes(gemm.result, call.result_dtype),
            names.MIN_ALIGNMENT_D_BYTES: alignment_bytes(gemm.result, call.result_dtype),
        }
        _set(lt.matmul_preference_set_attribute, lt.get_matmul_preference_attribute_dtype, preference, values)
        self._results, count = lt.MatmulHeuristicResult(_ALGORITHMS_ASKED), np.zeros((), np.int32)
        descriptors = self._handle, self._operation, self._a, self._b, self._result, self._result, preference
        lt.matmul_algo_get_heuristic(*descriptors, _ALGORITHMS_ASKED, self._results.ptr, count.ctypes.data)

        capability = (lt.matmul_algo_cap_get_attribute, lt.get_matmul_algo_cap_attribute_dtype)
        out_of_place = lt.MatmulAlgoCapAttribute.OUT_OF_PLACE_RESULT_SUPPORT
        offers = [self._results[index].ptr for index in range(int(count))]  # each starts with its algorithm
        return [offer for offer in offers if not call.residual or _get(*capability, offer, out_of_place)]

    def step(self) -> Any:
        call, gemm = self._call, self._call.gemm
        wanted = (offer for offer in self.offers if all(map(operator.eq, _attributes(offer), call.algorithm)))
        scale_type = ctypes.c_int32 if call.dtype == "int8" else ctypes.c_float
        self._alpha, self._beta = scale_type(1), scale_type(int(call.residual))
        added = "residual" if call.residual else gemm.result.buffer
        buffers = {"a": gemm.a.buffer, "b": gemm.b.buffer, "added": added, "result": gemm.result.buffer}
        step = declarations.with_functions(
            structs.Gemm,
            _functions(),
            handle=self._handle,
            operation=self._operation,
            alpha=ctypes.addressof(self._alpha),
            beta=ctypes.addressof(self._beta),
            a_layout=self._a,
            b_layout=self._b,
            result_layout=self._result,
            algorithm=next(wanted, self.offers[0]),
            **{role: BUFFERS.index(name) for role, name in buffers.items()},
            bias=BUFFERS.index("bias") if call.bias else -1,
            bias_attribute=self._lt.MatmulDescAttribute.BIAS_POINTER,
            workspace=BUFFERS.index(call.workspace.buffer),
            workspace_offset_bytes=call.workspace.offset_bytes,
            workspace_bytes=call.workspace_bytes,
        )
        step.owner = self
        return step
