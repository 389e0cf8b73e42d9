"""The path of `tuner.conv_*` and of fused layers. A warm call is a lookup, an allocation and launches."""

import itertools
from collections.abc import Callable, Hashable
from functools import cache, partial
from typing import Any

from solvers.cuda.program import raise_pending
from tuner.runtime import table
from tuner.runtime.arguments import Function, Options
from tuner.runtime.binding import bind
from tuner.runtime.call import Arrays, Site
from tuner.runtime.libraries import library_of
from tuner.runtime.memo import Memo
from tuner.settings import Settings, current

# Makes the entry for a new call: (function, arrays, options, settings, whether it has earned its best
# kernel).
Maker = Callable[[Function, Arrays, Options, Settings, bool], table.Entry]

_numbers: Memo[int] = Memo(2 * table.MOST_ENTRIES)  # for all of a call but its tensors
_counter = itertools.count()


@cache
def _link(*array_types: type) -> Any:
    """`torch_link`, if the C library can take arrays of these types."""
    library = library_of(array_types[0])
    if not library or library.module.__name__ != "torch":
        return None
    from tuner.runtime import torch_link

    is_plain = {*array_types} <= {library.module.Tensor, library.module.nn.Parameter}
    return torch_link if is_plain and torch_link.linked() else None


def _signature(arrays: Arrays, others: Hashable) -> Hashable:
    """Equal for calls that can share an entry, and None if the arrays are not even of the right kind."""
    try:
        return others, *library_of(type(next(iter(arrays.values())))).signature(arrays.values())  # type: ignore[arg-type, union-attr]
    except (AttributeError, TypeError, RuntimeError):
        return None


def run(function: Function, arrays: Arrays, options: Options, make: Maker) -> Any:
    """The result, or None if the entry leaves the call to PyTorch."""
    epoch, settings, tensors = table.epoch(), current(), [*arrays.values()]
    # The options' text tells 1 from 1.0 and True, and serves for lists, which have no hash.
    others = (function, make, settings, tuple.__repr__(options), *arrays)
    key: Any = None
    publish: Any = bool
    if link := "out" not in arrays and _link(*map(type, tensors)):
        if (number := _numbers.get(others)) is None:
            _numbers.remember(others, number := next(_counter))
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
        key = _signature(arrays, others)
    return table.serve(
        key,
        settings,
        epoch,
        partial(make, function, arrays, options),
        lambda entry: entry.calls[0] and entry.calls[0](arrays),
        publish,
    )


class _EmptyBatchError(Exception):
    """Carries the site of a call that needs no kernel."""


class _NegatedError(Exception):
    """An input has PyTorch's negative bit, so its memory is not its values."""


def _is_negated(array: Any) -> bool:
    return hasattr(array, "is_neg") and array.is_neg()


def _own_entry(
    function: Function, arrays: Arrays, options: Options, settings: Settings, has_earned: bool
) -> table.Entry:
    if any(name != "out" and _is_negated(array) for name, array in arrays.items()):
        raise _NegatedError
    site = Site(function, arrays, options)
    if site.request.is_empty:
        raise _EmptyBatchError(site)
    return table.Entry([bind(site, settings, has_earned, None, waits=False)], site)


def _is_unbatched(function: Function, arrays: Arrays, options: Options) -> bool:
    try:
        filter_axes = arrays["w"].ndim if "w" in arrays else len(options.result_shape)
        return next(iter(arrays.values())).ndim == filter_axes - 1 >= 2
    except (AttributeError, TypeError):
        return False


def _convolve_unbatched(function: Function, arrays: Arrays, options: Options) -> Any:
    """As a batch of one. Filters and vectors have no batch axis."""
    has_batch = function.direction != "bwd-weights"
    batched = {
        name: array[None]
        if name in ("x", "y", "residual", has_batch and "out") and hasattr(array, "ndim")
        else array
        for name, array in arrays.items()
    }
    if function.shape_name == "x_shape" and hasattr(options.result_shape, "__len__"):
        options = options._replace(result_shape=(1, *options.result_shape))
    result = convolve(function, batched, options)
    return arrays.get("out", result[0] if has_batch else result)


def convolve(function: Function, arrays: dict[str, Any], options: Options, **optional: Any) -> Any:
    for name, array in optional.items():
        if array is not None:
            arrays[name] = array
    if _is_unbatched(function, arrays, options):
        return _convolve_unbatched(function, arrays, options)
    try:
        return run(function, arrays, options, _own_entry)
    except _EmptyBatchError as empty:
        return empty.args[0].zeros(arrays.get("out"))
    except _NegatedError:
        resolved = {
            name: a.resolve_neg() if name != "out" and _is_negated(a) else a for name, a in arrays.items()
        }
        return convolve(function, resolved, options)
