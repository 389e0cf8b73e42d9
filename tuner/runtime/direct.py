"""The path of `tuner.conv_*` and of fused layers. A warm call is a lookup, an allocation and launches."""

import itertools
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

from solvers.cuda.program import raise_pending
from tuner.memo import Memo
from tuner.runtime import table
from tuner.runtime.arguments import Function, Options
from tuner.runtime.binding import bind
from tuner.runtime.call import Arrays, Site
from tuner.runtime.libraries import library_of
from tuner.settings import Settings, current

# Makes a new call's entry. It is told last whether the shape has earned its best kernel.
Maker = Callable[[Function, Arrays, Options, Settings, bool], table.Entry]

_numbers: Memo[int] = Memo(2 * table.MOST_ENTRIES)  # for all of a call but its tensors
_counter = itertools.count()
_IMMUTABLE = frozenset((int, float, bool, str, tuple, type(None)))


@cache
def _link(*array_types: type) -> Any:
    """`torch_link`, if the C library can take arrays of these types."""
    library = library_of(array_types[0])
    if not library or library.module.__name__ != "torch":
        return None
    from tuner.runtime import torch_link

    is_plain = {*array_types} <= {library.module.Tensor, library.module.nn.Parameter}
    return torch_link if is_plain and torch_link.linked() else None


def _signature(arrays: Arrays, number: int) -> Hashable:
    """Equal for calls that can share an entry, and None if the arrays are not even of the right kind."""
    try:
        return number, *library_of(type(next(iter(arrays.values())))).signature(arrays.values())  # type: ignore[arg-type, union-attr]
    except (AttributeError, TypeError, RuntimeError):
        return None


def _number(place: tuple[Any, ...], options: Options) -> int:
    kinds = (*map(type, options),)  # they tell 1 from 1.0 and True
    key = place, kinds, options if _IMMUTABLE.issuperset(kinds) else repr(options)
    try:
        number = _numbers.get(key)
    except TypeError:  # a tuple holds what has no hash
        number = _numbers.get(key := (place, kinds, repr(options)))
    if number is None:
        _numbers.remember(key, number := next(_counter))
    return number


def run(function: Function, arrays: Arrays, options: Options, make: Maker) -> Any:
    """The result, or None if the entry leaves the call to PyTorch."""
    epoch, settings, tensors = table.epoch(), current(), [*arrays.values()]
    number = _number((function, make, settings, *arrays), options)
    key: Any = None
    publish: Any = bool
    if link := "out" not in arrays and _link(*map(type, tensors)):
        try:
            result = link.replay(tensors, number)
        except RuntimeError:  # the dispatcher has no kernel for this kind of tensor, which `Site` will name
            pass
        else:
            if result is not None or (key := link.missed_key(link.linked())) == link.STAYS_WITH_PYTORCH:
                return result
            raise_pending()
            publish = partial(link.publish, key, [[*arrays]])
    else:
        key = _signature(arrays, number)
    return table.serve(
        key,
        settings,
        epoch,
        partial(make, function, arrays, options),
        lambda entry: entry.calls[0] and entry.calls[0](arrays),
        publish,
    )


class _DetourError(Exception):
    """A miss raises it with the function that serves a rare kind of call, so warm calls never look."""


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


def _own_entry(
    function: Function, arrays: Arrays, options: Options, settings: Settings, has_earned: bool
) -> table.Entry:
    if _is_unbatched(arrays, options):
        raise _DetourError(partial(_as_batch_of_one, function, arrays, options))
    if any(itertools.starmap(_is_negated, arrays.items())):
        resolved = {name: a.resolve_neg() if _is_negated(name, a) else a for name, a in arrays.items()}
        raise _DetourError(partial(convolve, function, resolved, options))
    site = Site(function, arrays, options)
    if site.request.is_empty:
        raise _DetourError(partial(site.zeros, arrays.get("out")))
    return table.Entry([bind(site, settings, has_earned, None, waits=False)], site, has_fallback=False)


def convolve(function: Function, arrays: dict[str, Any], options: Options, **optional: Any) -> Any:
    for name, array in optional.items():
        if array is not None:
            arrays[name] = array
    try:
        return run(function, arrays, options, _own_entry)
    except _DetourError as detour:
        (serve,) = detour.args
    return serve()
