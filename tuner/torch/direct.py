"""Calls that name their problem themselves, as fused layers and `tuner.conv_*` do. C repeats these too."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from solvers.cuda.program import raise_pending
from tuner.memo import Memo
from tuner.runtime import table
from tuner.runtime.call import Arrays, Call
from tuner.runtime.table import Entry
from tuner.torch import kernels, native, scope

_numbers: Memo[int] = Memo(2 * table.MAX_ENTRIES)
_counter = itertools.count()


def number_of(options: Hashable) -> int:
    """Stands for all of a call but its tensors, in the C kernel's key."""
    if (number := _numbers.get(options)) is None:
        _numbers.remember(options, number := next(_counter))
    return number


_NO_GRADIENT = (
    "the tuner.conv_* functions have no gradient. Detach their operands, or use PyTorch's own functions"
    " under tuner.torch.enable()"
)


class _RefusesGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, compute: Callable[[], Tensor], *operands: Any) -> Tensor:
        return compute()

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        raise RuntimeError(_NO_GRADIENT)

    jvp = backward


def without_gradient(compute: Callable[[], Tensor], arrays: Arrays) -> Tensor:
    """The result is as ever, but a backward pass that reaches it raises, where it would lose a gradient."""
    if "out" in arrays:
        raise RuntimeError(_NO_GRADIENT)
    return _RefusesGradient.apply(compute, *arrays.values())


class _FusedInvocation(kernels.TorchInvocation):
    def publish(self, entry: Entry) -> bool:
        if not entry.bound[0]:  # it comes back unfused, and is counted then
            entry.bindings = [entry.bindings[0]._replace(use=None)]
        return super().publish(entry)


class FusedCall:
    """One fused layer, prepared once. Calling it gives the result, or None where PyTorch should run.

    `describe(options, arrays)` checks the tensors, which come in the order of `names`, x and w first.
    """

    def __init__(
        self, describe: Callable[[Any, Arrays], Call], options: Hashable, names: Sequence[str], result: str
    ) -> None:
        self._part = kernels.Part(lambda arrays: describe(options, arrays), tuple(names), (result,))
        self._number = number_of((describe, repr(options), *names))

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        epoch, key = table.epoch, None
        if library := native.linked():
            if (result := native.REPLAY._op(tensors, self._number)) is not None:
                return result
            key, policy = native.missed(library)
            if key == native.STAYS_WITH_PYTORCH:
                return None
            raise_pending()
        else:
            policy = scope.policy(tensors[0], tensors[1], is_backward=False)
            key = kernels.python_key(self._number, policy, tensors)
        return _FusedInvocation([self._part], tensors, w=1).serve(key, policy, epoch)
