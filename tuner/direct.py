"""The path of `tuner.conv_*`. A warm call is a lookup, an allocation and launches."""

from collections.abc import Hashable, Sequence
from functools import cache, partial
from typing import Any

from solvers.caching import cached_property
from solvers.cuda.program import raise_pending
from tuner import settings
from tuner.runtime import dispatch, table
from tuner.runtime.arguments import Function, Options, describe_convolution
from tuner.runtime.call import Arrays, BoundCall, Call
from tuner.runtime.libraries import library_of

_IMMUTABLE = frozenset((int, float, bool, str, tuple, type(None)))


@cache
def _torch_path(*array_types: type) -> Any:
    """`tuner.torch.direct`, if the C kernel can take arrays of these types."""
    library = library_of(array_types[0])
    if not library or library.module.__name__ != "torch":
        return None
    from tuner.torch import direct

    is_plain = {*array_types} <= {library.module.Tensor, library.module.nn.Parameter}
    return direct if is_plain and direct.native.linked() else None


class _Invocation(dispatch.Invocation):
    def __init__(self, function: Function, arrays: Arrays, options: Options, key: Hashable) -> None:
        self._function, self._arrays, self._options, self._key = function, arrays, options, key

    @cached_property
    def call(self) -> Call:
        return describe_convolution(self._function, self._arrays, self._options)

    def parts(self) -> Sequence[Call]:
        return [self.call]

    def run(self, bound: Sequence[BoundCall | None]) -> Any:
        assert bound[0]
        return bound[0](self._arrays)[bound[0].call.problem.result]

    def publish(self, entry: table.Entry) -> bool:
        if not isinstance(self._key, bytes):
            return True
        names = [*self._arrays], self.call.problem.results
        return _torch_path(*map(type, self._arrays.values())).native.publish(self._key, entry, [names])


def _is_negated(name: str, array: Any) -> bool:
    """PyTorch's negative bit means that an input's memory is not its values."""
    return name != "out" and hasattr(array, "is_neg") and array.is_neg()


def _is_unbatched(arrays: Arrays, options: Options) -> bool:
    try:
        filter_axes = arrays["w"].ndim if "w" in arrays else len(options.result_shape)
        return next(iter(arrays.values())).ndim == filter_axes - 1 >= 2
    except (AttributeError, TypeError):
        return False


def _as_batch_of_one(function: Function, arrays: Arrays, options: Options) -> Any:
    has_batch = function.direction != "bwd-weights"  # of the result
    names = ("x", "y", "residual", has_batch and "out")
    batched = {name: a[None] if name in names and hasattr(a, "ndim") else a for name, a in arrays.items()}
    if function.shape_name == "x_shape" and hasattr(options.result_shape, "__len__"):
        options = options._replace(result_shape=(1, *options.result_shape))
    result = convolve(function, batched, options)
    return arrays.get("out", result[0] if has_batch else result)


def _zeros(call: Call, out: Any) -> Any:
    """An empty batch has an empty result, but its filter's gradient is zeros."""
    with call.library.scope(call.ordinal, "convtune"):
        result = call.allocator(call.results[call.problem.result])() if out is None else out
        result[...] = 0
    return result


def convolve(function: Function, arrays: dict[str, Any], options: Options, **optional: Any) -> Any:
    for name, array in optional.items():
        if array is not None:
            arrays[name] = array
    epoch, given, kinds = table.epoch, [*arrays.values()], (*map(type, options),)
    array_types: list[Any] = [*map(type, given)]
    library: Any = library_of(array_types[0])
    if library and library.needs_gradient(given):
        from tuner.torch.direct import without_gradient

        return without_gradient(partial(convolve, function, arrays, options), arrays)
    # The types tell 1 from 1.0 and True. A list or an array has no hash, and goes by its text.
    key: Any = function, kinds, options if _IMMUTABLE.issuperset(kinds) else repr(options), *arrays
    try:
        if path := "out" not in arrays and _torch_path(*array_types):
            if (result := path.native.REPLAY._op(given, path.number_of(key))) is not None:
                return result
            key, _ = path.native.missed(path.native.linked())
        else:
            hash(key := (key, settings.current(), *library.signature(given)))
    except (AttributeError, TypeError, RuntimeError):  # it has no key, and the checks will say what is wrong
        key = None
    raise_pending()
    invocation = _Invocation(function, arrays, options, key)
    if key not in table.entries:  # rare kinds of call get no entry, so warm ones never look for them
        if _is_unbatched(arrays, options):
            return _as_batch_of_one(function, arrays, options)
        if any(_is_negated(name, array) for name, array in arrays.items()):
            resolved = {name: a.resolve_neg() if _is_negated(name, a) else a for name, a in arrays.items()}
            return convolve(function, resolved, options)
        if invocation.call.is_empty:
            return _zeros(invocation.call, arrays.get("out"))
    return dispatch.serve(invocation, key, settings.current(), epoch)
