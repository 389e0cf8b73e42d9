"""A plan's steps as plain data, which the C library runs, or else Python in the same way."""

import contextlib
import ctypes
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from solvers.cuda import native
from solvers.cuda.driver import CudaError
from solvers.cuda.native import declarations, structs

# A step that only Python can run: a function of the buffers' addresses and a stream.
PythonStep = Callable[[tuple[int, ...], int], None]

_Addresses = ctypes.c_uint64 * structs.MAX_BUFFERS
_TENSOR_MAP_ALIGNMENT_BYTES = 64
_bias_lock = threading.Lock()
_thread = threading.local()


def raise_pending() -> None:
    """Raise what a Python step of this thread raised while C was running it."""
    if error := vars(_thread).pop("error", None):
        raise error


def _keep_pending(error: BaseException) -> bool:
    _thread.error = error
    return False


def _described(step: Any) -> Any:
    """As a `structs.Step`."""
    if isinstance(step, structs.Launch):
        return structs.Step(launch=ctypes.pointer(step))
    if isinstance(step, structs.Gemm):
        return structs.Step(gemm=ctypes.pointer(step))

    def run(addresses: int, stream: int | None) -> bool:
        step(tuple(_Addresses.from_address(addresses)[:]), stream or 0)
        return True

    library = native.library()  # without it, nothing calls back
    callback = library.catching((run, _keep_pending)) if library else run
    return declarations.with_functions(structs.Step, {"callback": callback})


def _check(status: int) -> None:
    if status == structs.CALLBACK_FAILED:
        raise_pending()
        raise RuntimeError("a step was interrupted")
    if status > structs.FIRST_CUBLAS_STATUS:
        raise CudaError(f"cuBLASLt failed with status {status - structs.FIRST_CUBLAS_STATUS}")
    if status:
        from cuda.bindings import driver

        raise CudaError(driver.CUresult(status).name)


@contextlib.contextmanager
def entered(driver: Any) -> Iterator[None]:
    """Make the driver's GPU current, unless one of its contexts is. The CPU has no driver."""
    device = ctypes.c_int()
    if not driver or (not driver.get_device(ctypes.byref(device)) and device.value == driver.device):
        yield
        return
    _check(driver.push_context(driver.primary_context))
    try:
        yield
    finally:
        driver.pop_context(ctypes.byref(ctypes.c_void_p()))


def is_capturing(driver: Any, stream: int) -> bool:
    """Asking about the default stream fails while another one captures, so a failure counts as yes."""
    status = ctypes.c_int()
    with entered(driver):
        return bool(driver.is_capturing(stream, ctypes.byref(status)) or status)


def params_storage(size_bytes: int) -> tuple[Any, int]:
    """A buffer, and an address in it that is aligned as the driver wants tensor maps."""
    storage = ctypes.create_string_buffer(size_bytes + _TENSOR_MAP_ALIGNMENT_BYTES)
    return storage, ctypes.addressof(storage) + -ctypes.addressof(storage) % _TENSOR_MAP_ALIGNMENT_BYTES


def _launch(driver: Any, step: Any, addresses: Sequence[int], stream: int) -> None:
    _storage, params = params_storage(step.param_bytes)
    ctypes.memmove(params, step.params, step.param_bytes)
    for patch in step.patches[: step.patch_count]:
        address = addresses[patch.buffer] + patch.offset_bytes
        if patch.kind == structs.TENSOR_MAP_PATCH:
            _check(driver.replace_address(params + patch.at_bytes, address))
        else:
            word = ctypes.c_uint32 if patch.kind == structs.FLOAT_PATCH else ctypes.c_uint64
            word.from_address(params + patch.at_bytes).value = address
    config = structs.LaunchConfig.from_buffer_copy(step.config)
    config.stream = stream
    _check(driver.launch(ctypes.byref(config), step.function, ctypes.byref(ctypes.c_void_p(params)), None))


def _multiply(gemm: Any, addresses: Sequence[int], stream: int) -> None:
    with _bias_lock:  # cuBLASLt takes the bias's address from the descriptor, which threads share
        bias = ctypes.byref(ctypes.c_uint64(addresses[gemm.bias]))
        status = gemm.bias >= 0 and gemm.set_attribute(gemm.operation, gemm.bias_attribute, bias, 8)
        status = status or gemm.matmul(
            *(gemm.handle, gemm.operation, gemm.alpha),
            *(addresses[gemm.a], gemm.a_layout, addresses[gemm.b], gemm.b_layout, gemm.beta),
            *(addresses[gemm.added], gemm.result_layout, addresses[gemm.result], gemm.result_layout),
            *(gemm.algorithm, addresses[gemm.workspace] + gemm.workspace_offset_bytes),
            *(gemm.workspace_bytes, stream),
        )
    _check(status and structs.FIRST_CUBLAS_STATUS + status)


class Program:
    """Call it with the addresses of `Problem.buffers` (0 where absent) and a stream. It never synchronises.

    A step is a `structs.Launch`, a `structs.Gemm` or a `PythonStep`. The CPU has no driver.
    """

    def __init__(self, steps: Sequence[Any], driver: Any = None) -> None:
        self._steps, self._driver = steps, driver
        described = declarations.array(structs.Step, [*map(_described, steps)])
        self.data = structs.Program(driver and ctypes.pointer(driver), described, len(steps))
        self._library = driver and native.library()

    def __call__(self, addresses: tuple[int, ...], stream: int) -> None:
        if self._library:
            return _check(self._library.run(ctypes.addressof(self.data), _Addresses(*addresses), stream))
        with entered(self._driver):
            for step in self._steps:
                if isinstance(step, structs.Launch):
                    _launch(self._driver, step, addresses, stream)
                elif isinstance(step, structs.Gemm):
                    _multiply(step, addresses, stream)
                else:
                    step(addresses, stream)
