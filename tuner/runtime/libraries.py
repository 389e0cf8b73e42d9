"""NumPy, CuPy and PyTorch behind one interface. Only the caller ever imports the last two."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from tuner.runtime.layout import Operand, dense_strides, memory_order

_SHORT_NAMES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
_LONG_NAMES = {short: long for long, short in _SHORT_NAMES.items()}


class Library:
    """NumPy, and what the other libraries share with it."""

    kind = "a NumPy array"

    def __init__(self, module: Any) -> None:
        self.module = module

    def signature(self, arrays: Sequence[Any]) -> list[Any]:
        """All that `describe` depends on, as cheaply as possible. It may raise on what is not an array."""
        return [
            a if a is None else (type(a), a.shape, a.strides, a.dtype, a.flags.writeable, a.ctypes.data & 3)
            for a in arrays
        ]

    @staticmethod
    def address(array: Any) -> int:
        return array.ctypes.data

    def describe(self, name: str, array: Any) -> Operand:
        dtype = array.dtype
        text = _SHORT_NAMES.get(dtype.name, dtype.name) if dtype.isnative else f"{dtype.name} (byte-swapped)"
        place = (self._ordinal(array), self.address(array), not getattr(array.flags, "writeable", True))
        return Operand(name, array.shape, array.strides, dtype.itemsize, text, *place)

    def _ordinal(self, array: Any) -> int | None:
        return None

    def allocator(
        self, shape: tuple[int, ...], channels_last: bool, dtype: str, ordinal: int | None
    ) -> Callable[[], Any]:
        order = memory_order(len(shape), channels_last)
        empty = partial(self.module.empty, [shape[axis] for axis in order], _LONG_NAMES.get(dtype, dtype))
        axes = [order.index(axis) for axis in range(len(shape))]
        return (lambda: empty().transpose(axes)) if channels_last else empty

    def copy(self, target: Any, source: Any) -> None:
        self.module.copyto(target, source)

    def stream_getter(self, ordinal: int | None) -> Callable[[], int]:
        return lambda: 0

    def on_device(self, run: Callable[..., Any], ordinal: int | None) -> Callable[..., Any]:
        """Make `run` allocate and copy on this GPU, whichever is current."""
        return run

    def hold(self, result: Any, scratch: list[Any]) -> None:
        """Keep a call's temporary arrays for as long as a captured graph may use them."""

    def mark_written(self, out: Any) -> None:
        pass


class _CuPy(Library):
    kind = "a CuPy array"

    def signature(self, arrays: Sequence[Any]) -> list[Any]:
        return [
            a if a is None else (type(a), a.shape, a.strides, a.dtype, a.data.device_id, a.data.ptr & 15)
            for a in arrays
        ]

    @staticmethod
    def address(array: Any) -> int:
        return array.data.ptr

    def _ordinal(self, array: Any) -> int | None:
        return array.data.device_id

    def stream_getter(self, ordinal: int | None) -> Callable[[], int]:
        current_stream = self.module.cuda.get_current_stream
        return lambda: current_stream(ordinal).ptr

    def on_device(self, run: Callable[..., Any], ordinal: int | None) -> Callable[..., Any]:
        cuda = self.module.cuda

        def guarded(arrays: Sequence[Any]) -> Any:
            with contextlib.nullcontext() if cuda.runtime.getDevice() == ordinal else cuda.Device(ordinal):
                return run(arrays)

        return guarded

    def hold(self, result: Any, scratch: list[Any]) -> None:
        # CuPy's pool knows nothing of graphs, and would hand this memory to the next allocation.
        if self.module.cuda.get_current_stream().is_capturing():
            weakref.finalize(result if result.base is None else result.base, scratch.clear)


class _PyTorch(Library):
    kind = "a PyTorch tensor"

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self.address = module.Tensor.data_ptr  # type: ignore[method-assign]

    def signature(self, arrays: Sequence[Any]) -> list[Any]:
        return [
            a if a is None else (type(a), a.shape, a.stride(), a.dtype, a.device, a.data_ptr() & 15)
            for a in arrays
        ]

    def describe(self, name: str, array: Any) -> Operand:
        torch = self.module
        is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if array.layout != torch.strided or array.is_nested or is_wrapper:
            raise TypeError(
                f"{name} must be a plain dense tensor, not a {array.layout} {type(array).__name__}"
            )
        if array.device.type not in ("cpu", "cuda"):
            raise ValueError(f"{name} is on {array.device}, and convtune runs on NVIDIA GPUs and the CPU")
        dtype, size = str(array.dtype).removeprefix("torch."), array.element_size()
        strides_bytes = tuple(size * step for step in array.stride())
        place = (array.device.index if array.is_cuda else None, array.data_ptr())
        return Operand(name, tuple(array.shape), strides_bytes, size, _SHORT_NAMES.get(dtype, dtype), *place)

    def allocator(
        self, shape: tuple[int, ...], channels_last: bool, dtype: str, ordinal: int | None
    ) -> Callable[[], Any]:
        torch = self.module
        return partial(
            torch.empty_strided,
            shape,
            dense_strides(shape, channels_last),
            dtype=getattr(torch, _LONG_NAMES.get(dtype, dtype)),
            device=torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal),
        )

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def stream_getter(self, ordinal: int | None) -> Callable[[], int]:
        if ordinal is None:
            return super().stream_getter(ordinal)
        return partial(self.module._C._cuda_getCurrentRawStream, ordinal)

    def mark_written(self, out: Any) -> None:
        self.module.autograd.graph.increment_version(out)


@cache
def _library(name: str) -> Library:
    return {"numpy": Library, "cupy": _CuPy, "torch": _PyTorch}[name](sys.modules[name])


@cache
def library_of(array_type: type) -> Library | None:
    if issubclass(array_type, np.ndarray):
        return _library("numpy")
    for name, class_name in (("cupy", "ndarray"), ("torch", "Tensor")):
        if issubclass(array_type, getattr(sys.modules.get(name), class_name, ())):
            return _library(name)
    return None


def describe(names: Sequence[str], arrays: Sequence[Any]) -> tuple[Library, list[Operand | None]]:
    """The arrays' library, and their descriptions. All but the first two arrays may be None."""
    kinds: list[type] = [type(array) for array in arrays]
    library = library_of(kinds[0])
    if not library:
        raise TypeError(f"{names[0]} must be a NumPy, CuPy or PyTorch array, not {kinds[0].__name__}")
    operands: list[Operand | None] = []
    for index, (name, array, kind) in enumerate(zip(names, arrays, kinds, strict=True)):
        if array is None and index > 1:
            operands.append(None)
        elif library_of(kind) is library:
            operands.append(library.describe(name, array))
        else:
            raise TypeError(
                f"{name} must be {library.kind}, as {names[0]} is, not {kind.__module__}.{kind.__name__}"
            )
    return library, operands
