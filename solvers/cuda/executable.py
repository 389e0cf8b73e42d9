"""A plan made ready on one GPU, so that a run only fills in addresses and launches."""

import ctypes
import struct
import threading
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from cuda.bindings import driver

from solvers.cuda.compiler import KernelCache
from solvers.cuda.driver import CudaError, checked, current_gpu, primary_context, probe_device
from solvers.cuda.params import pack_params
from solvers.plan import BUFFERS, SCALARS, Kernel, Launch, LibraryCall, Plan, TensorMap

_TENSOR_MAP_BYTES = 128
_write_address = struct.Struct("<Q").pack_into
# Never unloaded, since a captured graph may still hold one. Configs bound their number, not shapes.
_functions: dict[tuple[Kernel, int], Any] = {}


@cache
def _entry_point(name: str, *argument_types: Any) -> Callable[..., int]:
    """A driver function for the call path, where cuda-bindings' conversions cost more than the call."""
    address, _ = checked(driver.cuGetProcAddress(name.encode(), 12000, 0))
    return ctypes.CFUNCTYPE(ctypes.c_int, *argument_types)(int(address))


def _raise(status: int) -> None:
    raise CudaError(driver.CUresult(status).name)


def _function(kernel: Kernel, ordinal: int, kernels: KernelCache) -> Any:
    if (kernel, ordinal) not in _functions:
        device = probe_device(ordinal)
        module = checked(driver.cuModuleLoadData(kernels.cubin(kernel, device.architecture)))
        function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, device.shared_bytes))
        _functions[kernel, ordinal] = function
    return _functions[kernel, ordinal]


def _encode(tensor_map: TensorMap, address: int) -> bytes:
    kind = {1: "UINT8", 2: "UINT16", 4: "UINT32"}[tensor_map.element_bytes]
    tensor = (
        getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}"),
        len(tensor_map.sizes),
        address,
        [driver.cuuint64_t(size) for size in tensor_map.sizes],
        [driver.cuuint64_t(stride) for stride in tensor_map.strides_bytes],
    )
    options = (
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{tensor_map.swizzle_bytes}B"),
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    if tensor_map.lower_corner:
        corners = list(tensor_map.lower_corner), list(tensor_map.upper_corner)
        steps = [driver.cuuint32_t(step) for step in (1, *tensor_map.pixel_steps, 1)]
        encoded = checked(driver.cuTensorMapEncodeIm2col(*tensor, *corners, *tensor_map.box, steps, *options))
    else:
        box = [driver.cuuint32_t(size) for size in tensor_map.box]
        encoded = checked(
            driver.cuTensorMapEncodeTiled(*tensor, box, [driver.cuuint32_t(1)] * len(box), *options)
        )
    return ctypes.string_at(encoded.getPtr(), _TENSOR_MAP_BYTES)


class _LaunchAttribute(ctypes.Structure):
    """CUlaunchAttribute."""

    _fields_ = (("id", ctypes.c_uint64), ("value", ctypes.c_uint32 * 16))


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint32 * 3),
        ("block", ctypes.c_uint32 * 3),
        ("shared_bytes", ctypes.c_uint32),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(_LaunchAttribute)),
        ("attribute_count", ctypes.c_uint32),
    )


def _launch_config(launch: Launch, ordinal: int) -> _LaunchConfig:
    names = driver.CUlaunchAttributeID
    attributes: list[tuple[int, tuple[int, ...]]] = []
    if probe_device(ordinal).compute_capability >= 90:
        attributes.append((int(names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION), (1,)))
    if launch.cluster_blocks > 1:
        attributes.append((int(names.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION), (launch.cluster_blocks, 1, 1)))
    array = (_LaunchAttribute * 2)(*(_LaunchAttribute(*attribute) for attribute in attributes))
    return _LaunchConfig(
        launch.grid, (launch.threads, 1, 1), launch.shared_bytes, None, array, len(attributes)
    )


def _bind(
    launch: Launch, ordinal: int, kernels: KernelCache, scalars: Mapping[str, float]
) -> Callable[[tuple[int, ...], int], None]:
    packed = pack_params(launch, scalars)
    # The driver wants tensor maps at multiples of 64.
    storage = ctypes.create_string_buffer(len(packed.data) + 63)
    start = -ctypes.addressof(storage) % 64
    base = ctypes.addressof(storage) + start
    ctypes.memmove(base, bytes(packed.data), len(packed.data))
    pointers = [(start + at, BUFFERS.index(p.buffer), p.offset_bytes) for at, p in packed.pointers]
    unencoded = [(base + at, tensor_map) for at, tensor_map in packed.tensor_maps]
    maps = [(at, BUFFERS.index(m.pointer.buffer), m.pointer.offset_bytes) for at, m in unencoded]
    config, arguments = _launch_config(launch, ordinal), ctypes.c_void_p(base)
    function = int(_function(launch.kernel, ordinal, kernels))
    launch_kernel = _entry_point("cuLaunchKernelEx", *[ctypes.c_void_p] * 4)
    replace_address = _entry_point("cuTensorMapReplaceAddress", *[ctypes.c_void_p] * 2)

    def run(addresses: tuple[int, ...], stream: int) -> None:
        while unencoded:
            at, tensor_map = unencoded[-1]
            address = addresses[BUFFERS.index(tensor_map.pointer.buffer)] + tensor_map.pointer.offset_bytes
            ctypes.memmove(at, _encode(tensor_map, address), _TENSOR_MAP_BYTES)
            unencoded.pop()
        for at, buffer, offset_bytes in pointers:
            _write_address(storage, at, addresses[buffer] + offset_bytes)
        for at, buffer, offset_bytes in maps:
            if status := replace_address(at, addresses[buffer] + offset_bytes):
                _raise(status)
        config.stream = stream
        if status := launch_kernel(ctypes.addressof(config), function, ctypes.addressof(arguments), None):
            _raise(status)

    return run


class Executable:
    """Call it with the addresses of `BUFFERS` (0 where absent) and a stream. It never synchronises."""

    def __init__(
        self, plan: Plan, ordinal: int, kernels: KernelCache, scalars: Mapping[str, float] = SCALARS
    ) -> None:
        self.workspace_bytes = plan.workspace_bytes
        self._ordinal = ordinal
        self._context = int(primary_context(ordinal))
        self._seen_context = ctypes.c_void_p()
        self._get_context = _entry_point("cuCtxGetCurrent", ctypes.c_void_p)
        self._lock = threading.Lock()  # runs share the parameter blocks
        self._steps = []
        with current_gpu(ordinal):
            for step in plan.steps:
                assert isinstance(step, Launch | LibraryCall), "a plan for the CPU cannot run on a GPU"
                self._steps.append(
                    _bind(step, ordinal, kernels, scalars) if isinstance(step, Launch) else step.bind()
                )

    def __call__(self, addresses: tuple[int, ...], stream: int) -> None:
        with self._lock:
            self._get_context(ctypes.addressof(self._seen_context))
            if self._seen_context.value == self._context:
                for step in self._steps:
                    step(addresses, stream)
            else:
                with current_gpu(self._ordinal):
                    for step in self._steps:
                        step(addresses, stream)
