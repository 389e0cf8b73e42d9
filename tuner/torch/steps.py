"""Takes steps of a model that leave no trace in it, or in its inputs."""

import contextlib
import copy
import dataclasses
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves, tree_map_only

from tuner.torch import fusion

_CONTAINERS = (dict, OrderedDict, defaultdict, set, list, deque)


def remembered(model: nn.Module, names: Collection[str] | None = None) -> Callable[[], None]:
    """What gives each module its class and these attributes back, or all of them, and their items."""

    def attributes(module: nn.Module) -> dict[str, Any]:
        return {name: value for name, value in vars(module).items() if names is None or name in names}

    modules = [(module, type(module), attributes(module)) for module in model.modules()]
    values = [value for _, _, found in modules for value in found.values()]
    containers = [(value, copy.copy(value)) for value in values if type(value) in _CONTAINERS]

    def restore() -> None:
        for module, kind, found in modules:
            for name in attributes(module).keys() - found.keys():
                del vars(module)[name]
            vars(module).update(found)
            if type(module) is not kind:  # a lazy layer's changes
                module.__class__ = kind
        for container, items in containers:  # in place, since a hook's handle knows its table
            container.clear()
            (container.extend if isinstance(container, list | deque) else container.update)(items)

    return restore


def _on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _is_unchanged(tensor: Tensor, before: Tensor) -> bool:
    """By its bits, since a NaN equals nothing."""
    return torch.equal(*(bits.flatten().view(torch.uint8) for bits in (_on_host(tensor), before)))


@contextlib.contextmanager
def _values_kept(tensor: Tensor) -> Iterator[None]:
    """Some layers set their parameters from the first batch. The copy takes none of the GPU's memory."""
    kind, is_unset = type(tensor), is_lazy(tensor)
    before = tensor.data if is_unset else _on_host(tensor)
    try:
        yield
    finally:
        if is_unset:
            tensor.data, tensor.__class__ = before, kind
        elif tensor.shape == before.shape and not _is_unchanged(tensor, before):
            tensor.data.copy_(before)


def _is_dense(value: Tensor) -> bool:
    return value.layout is torch.strided and not (value.is_nested or value.is_quantized or value.is_meta)


def _own_tensors(model: nn.Module) -> set[Tensor]:
    values: list[Any] = [*model.parameters(), *model.buffers()]
    values += [value for module in model.modules() for value in vars(module).values()]
    plain = {value for value in values if type(value) in (Tensor, nn.Parameter) and _is_dense(value)}
    return plain.union(filter(is_lazy, values))


def _is_sharded(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("torch.distributed.fsdp") for kind in type(module).__mro__)


@contextlib.contextmanager
def _state_kept(model: nn.Module) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # FSDP swaps parameters in and out, and keeps its own account of that.
        is_sharded = any(map(_is_sharded, model.modules()))
        stack.callback(remembered(model, fusion.ATTRIBUTES if is_sharded else None))
        for tensor in () if is_sharded else _own_tensors(model):
            stack.enter_context(_values_kept(tensor))
        # Copies, since a backward pass that is still to come may have saved the running statistics.
        copies = {buffer: buffer.clone() for buffer in model.buffers() if not is_lazy(buffer)}
        for module in model.modules():
            for name, buffer in module._buffers.items():
                if buffer in copies:
                    module._buffers[name] = copies[buffer]
                    stack.callback(module._buffers.__setitem__, name, buffer)
        yield


def _stand_in(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which the model may change in place."""
    own = tensor.detach()
    if _is_dense(own) and all(step or size == 1 for size, step in zip(own.shape, own.stride(), strict=True)):
        own = own.new_empty_strided(own.shape, own.stride()).copy_(own)
    return own.requires_grad_(tensor.requires_grad)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            yield leaf
        elif dataclasses.is_dataclass(type(leaf)):
            yield from _tensors_in([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])


def _is_reentrant(results: Sequence[Tensor]) -> bool:
    """Whether a checkpoint on the way runs a backward pass of its own, which `autograd.grad` cannot have."""
    waiting, seen = [result.grad_fn for result in results], set()
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
    return any(node.name() == "CheckpointFunctionBackward" for node in seen)


@contextlib.contextmanager
def _gradient_kept(tensor: Tensor) -> Iterator[None]:
    hooks = tensor._post_accumulate_grad_hooks or {}  # they may take an optimiser's step
    gradient, saved = tensor.grad, dict(hooks)
    tensor.grad = None
    hooks.clear()
    try:
        yield
    finally:
        tensor.grad = gradient
        hooks.update(saved)


@contextlib.contextmanager
def stepping(
    model: nn.Module, inputs: Sequence[Any], named_inputs: Mapping[str, Any]
) -> Iterator[Callable[[], None]]:
    """What takes an eager step, with the backward pass if the model is training."""
    given = tree_map_only(Tensor, _stand_in, (inputs, named_inputs))
    tensors = [*_tensors_in(given), *model.parameters()]
    sources = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
    originals = _tensors_in((inputs, named_inputs))
    needs_copies = any(tensor.requires_grad and not tensor.is_leaf for tensor in originals)
    is_reentrant = None

    def step() -> None:
        nonlocal is_reentrant
        # Autograd lets the model change an input in place only if that is no leaf.
        arguments, named = tree_map_only(Tensor, Tensor.clone, given) if needs_copies else given
        results = [result for result in _tensors_in(model(*arguments, **named)) if result.requires_grad]
        if not (model.training and results and sources):
            return
        ones = list(map(torch.ones_like, results))
        if is_reentrant is None:
            is_reentrant = _is_reentrant(results)
            for source in sources if is_reentrant else ():
                stack.enter_context(_gradient_kept(source))
        if is_reentrant:
            torch.autograd.backward(results, ones)
        else:
            torch.autograd.grad(results, sources, ones, allow_unused=True)

    with contextlib.ExitStack() as stack:
        stack.callback(torch.clear_autocast_cache)
        stack.enter_context(_state_kept(model))
        gpus = {tensor.device.index for tensor in tensors if tensor.is_cuda}
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield step
