"""The call path. A warm call makes a signature, looks it up, allocates and launches."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from solvers.cuda.driver import probe_device
from solvers.device import CPU
from solvers.plan import BUFFERS
from tuner.runtime import runners
from tuner.runtime.arguments import Function, Options, Request, make_request
from tuner.runtime.choice import Choice, Solution
from tuner.runtime.layout import Operand
from tuner.runtime.libraries import Library, describe, library_of
from tuner.runtime.memo import Memo
from tuner.settings import Settings, current

MAX_CALLS = 2048
Arrays = tuple[Any, Any, Any, Any, Any]  # as `Function.array_names` says
Call = Callable[[Arrays], Any]

_WORKSPACE = BUFFERS.index("workspace")
_calls: Memo[Call] = Memo(MAX_CALLS)


class Site:
    """A call whose arguments have been checked, before anything is chosen for it."""

    def __init__(
        self, function: Function, arrays: Arrays, options: Sequence[Any], channels_last: bool | None = None
    ) -> None:
        self.function = function
        self.library: Library
        self.operands: list[Operand | None]
        self.library, self.operands = describe(function.array_names, arrays)
        self.request: Request = make_request(function, self.operands, Options(*options), channels_last)
        self.ordinal = next(operand.ordinal for operand in self.operands if operand)
        self.device = CPU if self.ordinal is None else probe_device(self.ordinal)
        self._stream = self.library.stream_getter(self.ordinal)

    def choose(self, settings: Settings) -> Choice:
        return runners.choose(self.request.problem, self.device, self.ordinal, self._stream(), settings)

    def _allocator(self, shape: tuple[int, ...], dtype: str) -> Callable[[], Any]:
        return self.library.allocator(shape, self.request.channels_last, dtype, self.ordinal)

    def empty_call(self) -> Call:
        """An empty batch has an empty result, but its filter's gradient is zeros."""
        allocate = self._allocator(self.request.result_shape, self.request.problem.result_dtype)

        def call(arrays: Arrays) -> Any:
            result = allocate() if arrays[-1] is None else arrays[-1]
            result[...] = 0
            return result

        return self.library.on_device(call, self.ordinal)

    def bind(self, solution: Solution, run: runners.Run) -> Call:
        """All that does not depend on addresses is worked out here, once."""
        library, request, problem, stream = self.library, self.request, self.request.problem, self._stream
        address, buffers = library.address, (*self.function.buffers, "bias", "residual")
        inputs = [
            (index, name, operand)
            for index, (name, operand) in enumerate(zip(buffers, self.operands, strict=False))
            if operand
        ]
        direct = [(index, BUFFERS.index(name)) for index, name, _ in inputs if request.in_place[index]]
        copied = [
            (index, BUFFERS.index(name), self._allocator(operand.shape, operand.dtype))
            for index, name, operand in inputs
            if not request.in_place[index]
        ]
        extents = [(slot, problem.size_bytes(BUFFERS[slot])) for _, slot in direct]
        result_slot, result_bytes = BUFFERS.index(problem.result), problem.size_bytes(problem.result)
        new_result = self._allocator(request.result_shape, problem.result_dtype)
        new_workspace = solution.workspace_bytes and self._allocator((solution.workspace_bytes,), "uint8")

        def is_free(out: Any, addresses: list[int]) -> bool:
            start = address(out)
            return all(
                start + result_bytes <= addresses[slot] or addresses[slot] + size <= start
                for slot, size in extents
            )

        def call(arrays: Arrays) -> Any:
            addresses, scratch, out = [0] * len(BUFFERS), [], arrays[-1]
            for index, slot in direct:
                addresses[slot] = address(arrays[index])
            for index, slot, allocate in copied:
                scratch.append(allocate())
                library.copy(scratch[-1], arrays[index])
                addresses[slot] = address(scratch[-1])
            result = out if request.in_place[-1] and is_free(out, addresses) else new_result()
            addresses[result_slot] = address(result)
            if new_workspace:
                scratch.append(new_workspace())
                addresses[_WORKSPACE] = address(scratch[-1])
            run(tuple(addresses), stream())
            if out is not None:
                if result is not out:
                    library.copy(out, result)
                    scratch.append(result)
                library.mark_written(out)
                result = out
            if scratch:
                library.hold(result, scratch)
            return result

        return library.on_device(call, self.ordinal)


def signature(function: Function, arrays: Arrays, options: Sequence[Any], settings: Settings) -> Hashable:
    """Equal for calls that can share a `Call`, and None if the arrays are not even of the right kind."""
    try:
        # The options' text tells 1 from 1.0 and True, and serves for lists, which have no hash.
        return function, settings, repr(options), *library_of(type(arrays[0])).signature(arrays)  # type: ignore[arg-type, union-attr]
    except (AttributeError, TypeError, RuntimeError):
        return None


def convolve(function: Function, arrays: Arrays, options: Sequence[Any]) -> Any:
    settings = current()
    key = signature(function, arrays, options, settings)
    call = _calls.get(key)
    if call is None:
        site = Site(function, arrays, options)
        if site.request.is_empty:
            return site.empty_call()(arrays)
        choice = site.choose(settings)
        call = site.bind(*runners.load(choice, site.ordinal, settings))
        if choice.is_final and key:
            _calls.remember(key, call)
    return call(arrays)
