"""NumPy, CuPy and PyTorch behind one interface. Only the caller ever imports the last two."""

import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any

from numpy import ma  # now, since a child forked during a late import would wait for its lock for good

from solvers.dtypes import TYPES, short_name
from tuner.runtime.layout import Operand, dense_strides, memory_order

_NOTHING = contextlib.nullcontext()
_torch_name = cache(short_name)


def _library_name(dtype: str) -> str:
    return TYPES[dtype].library_name if dtype in TYPES else dtype


class Library:
    """NumPy, and what the other libraries share with it."""

    kind = "a NumPy array"
    out_of_memory: type[BaseException] = MemoryError

    def __init__(self, module: Any) -> None:
        self.module = module

    def signature(self, arrays: Iterable[Any]) -> list[Any]:
        """All that `describe` depends on, as cheaply as possible. It may raise on what is not an array."""
        return [
            (type(a), a.shape, a.strides, a.dtype, a.flags.writeable, a.ctypes.data & 3, ma.is_masked(a))
            for a in arrays
        ]

    def address(self, array: Any) -> int:
        return array.ctypes.data

    def describe(self, name: str, array: Any) -> Operand:
        if isinstance(array, ma.MaskedArray) and ma.is_masked(array):
            raise TypeError(f"{name} has masked values, which would be used: pass {name}.filled(0)")
        dtype = array.dtype
        text = short_name(dtype) if dtype.isnative else f"{dtype.name} (byte-swapped)"
        place = (self._ordinal(array), self.address(array), not getattr(array.flags, "writeable", True))
        return Operand(name, array.shape, array.strides, dtype.itemsize, text, *place)

    def _ordinal(self, array: Any) -> int | None:
        return None

    def allocator(
        self, shape: tuple[int, ...], channels_last: bool, dtype: str, ordinal: int | None
    ) -> Callable[[], Any]:
        order = memory_order(len(shape), channels_last)
        empty = partial(self.module.empty, [shape[axis] for axis in order], _library_name(dtype))
        axes = [order.index(axis) for axis in range(len(shape))]
        return (lambda: empty().transpose(axes)) if channels_last else empty

    def copy(self, target: Any, source: Any) -> None:
        self.module.copyto(target, source)

    def stream_getter(self, ordinal: int | None) -> Callable[[], int]:
        return lambda: 0

    def scope(self, ordinal: int | None, label: str) -> contextlib.AbstractContextManager[Any]:
        """For one call: its GPU allocates and copies, whichever is current, and a profiler sees its label."""
        return _NOTHING

    def hold(self, result: Any, scratch: list[Any]) -> None:
        """Keep a call's temporary arrays for as long as a captured graph may use them."""

    def will_write(self, array: Any) -> None:
        """Called before the address of one of the caller's arrays is taken for writing."""

    def mark_written(self, out: Any) -> None:
        pass

    def needs_gradient(self, arrays: Iterable[Any]) -> bool:
        return False


class _CuPy(Library):
    kind = "a CuPy array"

    def signature(self, arrays: Iterable[Any]) -> list[Any]:
        return [(type(a), a.shape, a.strides, a.dtype, a.data.device_id, a.data.ptr & 15) for a in arrays]

    def address(self, array: Any) -> int:
        return array.data.ptr

    def _ordinal(self, array: Any) -> int | None:
        return array.data.device_id

    def stream_getter(self, ordinal: int | None) -> Callable[[], int]:
        current_stream = self.module.cuda.get_current_stream
        return lambda: current_stream(ordinal).ptr

    def scope(self, ordinal: int | None, label: str) -> contextlib.AbstractContextManager[Any]:
        cuda = self.module.cuda
        return _NOTHING if cuda.runtime.getDevice() == ordinal else cuda.Device(ordinal)

    def hold(self, result: Any, scratch: list[Any]) -> None:
        # CuPy's pool knows nothing of graphs, and would hand this memory to the next allocation.
        if self.module.cuda.get_current_stream().is_capturing():
            weakref.finalize(result if result.base is None else result.base, scratch.clear)


class _PyTorch(Library):
    kind = "a PyTorch tensor"

    def __init__(self, module: Any) -> None:
        self.module, self.out_of_memory = module, module.OutOfMemoryError

    def address(self, array: Any) -> int:
        """`data_ptr` would give a lazy clone memory of its own."""
        start = self.module._C._data_address(array)
        return start and start + array.storage_offset() * array.element_size()

    def signature(self, arrays: Iterable[Any]) -> list[Any]:
        address = self.address
        return [
            (type(a), a.shape, a.stride(), a.dtype, a.device, address(a) & 15, a.is_neg()) for a in arrays
        ]

    def needs_gradient(self, arrays: Iterable[Any]) -> bool:
        torch = self.module
        if torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled():
            return True
        return torch.is_grad_enabled() and any([getattr(array, "requires_grad", False) for array in arrays])

    def describe(self, name: str, array: Any) -> Operand:
        torch = self.module
        is_wrapper = type(array).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if array.layout is not torch.strided or array.is_nested or is_wrapper:
            raise TypeError(
                f"{name} must be a plain dense tensor, not a {array.layout} {type(array).__name__}"
            )
        if not (array.is_cpu or (array.is_cuda and not torch.version.hip)):
            place = "a ROCm GPU" if array.is_cuda else array.device
            raise ValueError(f"{name} is on {place}, and convtune runs on NVIDIA GPUs and the CPU")
        if array.is_neg():
            raise ValueError(
                f"{name} has the negative bit, so its memory is not its values: use resolve_neg()"
            )
        if not (address := self.address(array)) and array.numel():
            raise ValueError(f"{name} has no memory")
        size = array.element_size()
        strides_bytes = tuple([size * step for step in array.stride()])
        dtype, ordinal = _torch_name(array.dtype), array.get_device() if array.is_cuda else None
        return Operand(name, tuple(array.shape), strides_bytes, size, dtype, ordinal, address)

    def allocator(
        self, shape: tuple[int, ...], channels_last: bool, dtype: str, ordinal: int | None
    ) -> Callable[[], Any]:
        torch, strides = self.module, dense_strides(shape, channels_last)
        device = torch.device("cpu") if ordinal is None else torch.device("cuda", ordinal)
        torch_dtype = getattr(torch, _library_name(dtype))
        return partial(torch.empty_strided, shape, strides, dtype=torch_dtype, device=device)

    def copy(self, target: Any, source: Any) -> None:
        target.detach().copy_(source.detach())

    def stream_getter(self, ordinal: int | None) -> Callable[[], int]:
        if ordinal is None:
            return super().stream_getter(ordinal)
        return partial(self.module._C._cuda_getCurrentRawStream, ordinal)

    def scope(self, ordinal: int | None, label: str) -> contextlib.AbstractContextManager[Any]:
        is_profiled = self.module._C._autograd._profiler_enabled()
        return self.module.profiler.record_function(label) if is_profiled else _NOTHING

    def will_write(self, array: Any) -> None:
        array.data_ptr()  # a lazy clone stops sharing its memory

    def mark_written(self, out: Any) -> None:
        self.module.autograd.graph.increment_version(out)


_KINDS = {("numpy", "ndarray"): Library, ("cupy", "ndarray"): _CuPy, ("torch", "Tensor"): _PyTorch}
_libraries: dict[str, Library] = {}


@cache
def library_of(array_type: Any) -> Library | None:
    for (name, class_name), kind in _KINDS.items():
        if issubclass(array_type, getattr(sys.modules.get(name), class_name, ())):
            return _libraries.setdefault(name, kind(sys.modules[name]))
    return None


def describe(arrays: Mapping[str, Any], names: Mapping[str, str]) -> tuple[Library, dict[str, Operand]]:
    """The arrays' library, and their descriptions. `names` has those that the caller knows by another."""
    first_name, first = next(iter(names.values())), next(iter(arrays.values()))
    kind: Any = type(first)
    if not (library := library_of(kind)):
        raise TypeError(f"{first_name} must be a NumPy, CuPy or PyTorch array, not {type(first).__name__}")
    operands = {}
    for buffer, array in arrays.items():
        name, kind = names.get(buffer, buffer), type(array)
        if library_of(kind) is not library:
            raise TypeError(
                f"{name} must be {library.kind}, as {first_name} is, not {kind.__module__}.{kind.__name__}"
            )
        operands[buffer] = library.describe(name, array)
    return library, operands
