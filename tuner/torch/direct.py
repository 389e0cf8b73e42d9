"""Calls that name their problem themselves, as fused layers and `tuner.conv_*` do. C repeats these too."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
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

    jvp: Any = backward


def without_gradient(compute: Callable[[], Tensor], arrays: Arrays) -> Tensor:
    """The result is as ever, but a backward pass that reaches it raises, where it would lose a gradient."""
    if "out" in arrays:
        raise RuntimeError(_NO_GRADIENT)
    return _RefusesGradient.apply(compute, *arrays.values())


class _FusedInvocation(kernels.TorchInvocation):
    by_pytorch: Callable[[Sequence[Tensor]], Any]

    def run_pytorch_for(self, part: kernels.Part, arguments: Sequence[Any]) -> Any:
        return self.by_pytorch(arguments)

    def publish(self, entry: Entry) -> bool:
        if not entry.bound[0]:  # it comes back unfused, and is counted then
            entry.bindings = [entry.bindings[0]._replace(use=None)]
        return super().publish(entry)


def restrided(y: Tensor) -> Tensor:
    """A tensor of one channel or one pixel is dense in both layouts. Most of PyTorch's operations then give
    their result contiguous strides, from which a later convolution takes its layout."""
    return y.view(-1).view(y.shape) if y.stride(1) == 1 and y.is_contiguous() else y


def restrided_call(call: Call) -> Call:
    result = call.results[call.problem.result]
    if 1 not in (result.shape[1], math.prod(result.shape[2:])):
        return call
    return replace(call, results={**call.results, call.problem.result: result._replace(channels_last=False)})


class FusedCall:
    """One fused layer, prepared once. Calling it gives its results, or None where PyTorch should run.

    `describe(options, arrays)` checks the tensors, which come in the order of `names`: x first, and then a
    convolution's filter. `by_pytorch` takes the same tensors, for a job to measure against. With
    `restrides`, the result's strides are those that `restrided` gives.
    """

    def __init__(
        self,
        describe: Callable[[Any, Arrays], Call],
        options: Any,
        names: Sequence[str],
        results: Sequence[str],
        by_pytorch: Callable[[Any], Any],
        replay: Any,
        restrides: bool = False,
    ) -> None:
        def described(arrays: Arrays) -> Call:
            return restrided_call(describe(options, arrays)) if restrides else describe(options, arrays)

        self._part = kernels.Part(described, tuple(names), tuple(results))
        self._by_pytorch = by_pytorch
        self._number = number_of((describe, repr(options), restrides, *names))
        self._replay, self._is_norm = replay._op, replay is not native.REPLAY
        self._is_backward = replay is native.REPLAY_NORM[True]

    def __call__(self, tensors: Sequence[Tensor], momentum: float = 0.0) -> Any:
        key: Hashable
        epoch, w = table.epoch, 0 if self._is_norm else 1
        if library := native.linked():
            if not self._is_norm:
                if (result := self._replay(tensors, self._number)) is not None:
                    return result
            elif (results := self._replay(tensors, self._number, momentum))[0] is not None:
                return results
            key, policy = native.missed(library)
            if key == native.STAYS_WITH_PYTORCH:
                return None
            raise_pending()
        else:
            policy = scope.policy(tensors[0], tensors[w], self._is_backward)
            key = kernels.python_key(self._number, policy, tensors)
        invocation = _FusedInvocation([self._part], tensors, w, momentum)
        invocation.by_pytorch = self._by_pytorch
        return invocation.serve(key, policy, epoch)
