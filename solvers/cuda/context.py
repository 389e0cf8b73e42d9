"""What is kept for one GPU: the kernels loaded on it, and the driver's functions for the call path.

Kernels are loaded as CUkernels, which belong to no CUDA context. So a launch runs in whichever context
of that GPU is current, such as a green context, and keeps its place in that context's streams.
"""

import contextlib
import ctypes
from array import array
from collections.abc import Iterator, Sequence
from ctypes import c_int, c_void_p
from functools import cache
from typing import Any

from cuda.bindings import driver

from solvers.caching import cached_property
from solvers.cuda.compiler import KernelCache
from solvers.cuda.driver import (
    CudaError,
    allows_early_launch,
    checked,
    current_gpu,
    primary_context,
    probe_device,
)
from solvers.cuda.native import declarations, structs
from solvers.plan import Kernel, Plan, TensorMap

_DRIVER_FUNCTIONS = {
    "get_device": "cuCtxGetDevice",
    "push_context": "cuCtxPushCurrent",
    "pop_context": "cuCtxPopCurrent",
    "replace_address": "cuTensorMapReplaceAddress",
    "launch": "cuLaunchKernelEx",
    "is_capturing": "cuStreamIsCapturing",
}
_TYPES, _SWIZZLES = driver.CUtensorMapDataType, driver.CUtensorMapSwizzle
_TYPE_BY_BYTES = {size: int(getattr(_TYPES, f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * size}")) for size in (1, 2, 4)}
_TF32 = int(_TYPES.CU_TENSOR_MAP_DATA_TYPE_TFLOAT32)
_SWIZZLE_BY_BYTES = {
    size: int(getattr(_SWIZZLES, f"CU_TENSOR_MAP_SWIZZLE_{size}B")) for size in (32, 64, 128)
}
_NO_INTERLEAVE = int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE)
_L2_PROMOTION = int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B)
_ZERO_FILL = int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)


def _address(name: str) -> int:
    return int(checked(driver.cuGetProcAddress(name.encode(), 12000, 0))[0])


@cache
def _encoder(name: str) -> Any:
    """Called directly, since cuda-bindings' conversions cost many times the call."""
    return ctypes.PYFUNCTYPE(c_int)(_address(name))


def _c_array(type_code: str, items: Sequence[int]) -> bytes:
    return array(type_code, items).tobytes()


class Context:
    def __init__(self, ordinal: int) -> None:
        self.ordinal, self.device = ordinal, probe_device(ordinal)
        self.allows_early_launch = allows_early_launch(ordinal)
        addresses = {field: _address(name) for field, name in _DRIVER_FUNCTIONS.items()}
        self._handle = checked(driver.cuDeviceGet(ordinal))
        self.driver = declarations.with_functions(
            structs.Driver, addresses, primary_context=int(primary_context(ordinal)), device=int(self._handle)
        )
        # Never unloaded, since a captured graph may still hold one. Configs bound their number, not shapes.
        self.functions: dict[Kernel, int] = {}

    @contextlib.contextmanager
    def beside_captures(self) -> Iterator[None]:
        """Lets this thread allocate and wait, which would otherwise break a graph capture in any thread."""
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(previous)

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Loading may allocate, which must not tie memory to a passing context."""
        with current_gpu(self.ordinal), self.beside_captures():
            yield

    def load(self, kernel: Kernel, cubin: bytes) -> int:
        with self.loading():
            library = checked(driver.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
            function = checked(driver.cuLibraryGetKernel(library, kernel.name.encode()))
            checked(driver.cuKernelGetFunction(function))  # loads it now, so that no launch fails at that
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuKernelSetAttribute(limit, self.device.shared_bytes, function, self._handle))
        return self.functions.setdefault(kernel, int(function))

    def uncompiled(self, plan: Plan, cache: KernelCache) -> list[Kernel]:
        """The plan's kernels that are neither loaded nor in the cache."""
        unloaded = (kernel for kernel in dict.fromkeys(plan.kernels) if kernel not in self.functions)
        return [kernel for kernel in unloaded if not cache.contains(kernel, self.device.architecture)]

    def function(self, kernel: Kernel, kernels: KernelCache) -> int:
        architecture = self.device.architecture
        return self.functions.get(kernel) or self.load(kernel, kernels.cubin(kernel, architecture))

    @cached_property
    def _placeholder_address(self) -> int:
        """A tensor map is encoded before any operand is known. Each run then replaces its address."""
        with self.loading():
            return int(checked(driver.cuMemAlloc(256)))

    def encode(self, tensor_map: TensorMap, target_address: int) -> None:
        """Write the descriptor to a 64-byte aligned place. The context must be current."""
        sizes, box = tensor_map.sizes, tensor_map.box
        if tensor_map.lower_corner:
            corners = _c_array("i", tensor_map.lower_corner), _c_array("i", tensor_map.upper_corner)
            steps = _c_array("I", (1, *tensor_map.pixel_steps, 1))
            encode, window = _encoder("cuTensorMapEncodeIm2col"), (*corners, *box, steps)
        else:
            steps = _c_array("I", [1] * len(box))
            encode, window = _encoder("cuTensorMapEncodeTiled"), (_c_array("I", box), steps)
        data_type = _TF32 if tensor_map.rounds_to_tf32 else _TYPE_BY_BYTES[tensor_map.element_bytes]
        status = encode(
            *(c_void_p(target_address), data_type, len(sizes)),
            c_void_p(self._placeholder_address),
            *(_c_array("Q", sizes), _c_array("Q", tensor_map.strides_bytes), *window),
            *(_NO_INTERLEAVE, _SWIZZLE_BY_BYTES[tensor_map.swizzle_bytes], _L2_PROMOTION, _ZERO_FILL),
        )
        if status:
            raise CudaError(driver.CUresult(status).name)


context_of = cache(Context)
