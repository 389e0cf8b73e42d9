"""PyTorch's own samples give the same results, strides, gradients and errors under `enable`."""

import copy
import warnings
from functools import partial

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map

with warnings.catch_warnings(action="ignore"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db

from tuner.torch import disable, enable

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
OPERATORS = {each.name: each for each in op_db if each.name.startswith("nn.functional.conv")}
MODULES = {each.name: each for each in module_db if "Conv" in each.name}


def assert_same_with_convtune(run, tensors):
    def results():
        y = run()
        weights = torch.arange(y.numel()).reshape(y.shape).sin()
        return y, *torch.autograd.grad(y, [each for each in tensors if each.requires_grad], weights)

    expected = results()
    enable(force=True)
    for _ in range(2):  # a miss, and a hit
        found = results()
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-5 and ours.shape == theirs.shape
        assert found[0].stride() == expected[0].stride()
    disable()


@pytest.mark.parametrize("name", OPERATORS)
def test_operators(name, path, served):
    info = OPERATORS[name]
    samples = list(info.sample_inputs("cpu", torch.float32, requires_grad=True))
    for sample in samples + [each.noncontiguous() for each in samples]:
        tensors = [each for each in (sample.input, *sample.args) if isinstance(each, torch.Tensor)]
        assert_same_with_convtune(lambda s=sample: info.op(s.input, *s.args, **s.kwargs), tensors)
    assert served()["ours"] >= 8 * len(samples)
    enable(force=True)
    for case in info.error_inputs("cpu") if info.error_inputs_func else ():
        with pytest.raises(case.error_type, match=case.error_regex):
            info.op(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)


@pytest.mark.parametrize("name", MODULES)
def test_modules(name, path, served):
    info = MODULES[name]
    samples = info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=True)
    for sample in samples:
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        (x,) = sample.forward_input.args
        module(x)  # a lazy one makes its parameters
        assert_same_with_convtune(lambda m=module, x=x: m(x), [x, *module.parameters()])
    assert served()["ours"] == 6 * len(samples)


NORMS = ("batch_norm", "instance_norm", "group_norm")
NORM_OPERATORS = {
    each.full_name: each
    for each in op_db
    if each.name in ("native_batch_norm", *(f"nn.functional.{name}" for name in NORMS))
    and not each.variant_test_name
}
NORM_MODULES = {
    each.name: each
    for each in module_db
    if any(name in each.name for name in ("BatchN", "InstanceN", "GroupN"))
}
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def assert_same_twice_differentiated(run, sample):
    """`run` gets a copy of the sample, whose running statistics it may move, and gives its tensors."""

    def results(dtype):
        y, tensors = run(copy.deepcopy(sample), dtype)
        sources = [each for each in tensors if each.requires_grad]
        weights = torch.arange(y.numel(), device=y.device).reshape(y.shape).sin().to(dtype)
        first = torch.autograd.grad(y, sources, weights, create_graph=True, materialize_grads=True)
        penalty = sum(each.square().sum() for each in first) + y.sum()
        return y, *tensors, *first, *torch.autograd.grad(penalty, sources, materialize_grads=True)

    exact, expected = results(torch.float64), results(torch.float32)
    enable(force=True)
    for _ in range(2):
        found = results(torch.float32)
        for ours, theirs, truth in zip(found, expected, exact, strict=True):
            # Some samples have a variance near zero, where any rounding is magnified.
            error, their_error = ((each - truth).nan_to_num().double().norm() for each in (ours, theirs))
            assert error <= 4 * their_error + 1e-4 * truth.nan_to_num().double().norm() + 1e-4
            assert ours.shape == theirs.shape and (ours.isnan() == theirs.isnan()).all()
        assert found[0].stride() == expected[0].stride()
    disable()


def as_type(value, dtype):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point()):
        return value
    return value.detach().to(dtype).requires_grad_(value.requires_grad)


@on_both
@pytest.mark.parametrize("name", NORM_OPERATORS)
def test_norm_operators(name, device, path, served):
    info = NORM_OPERATORS[name]

    def run(sample, dtype):
        arguments, named = tree_map(partial(as_type, dtype=dtype), sample)
        y = tree_leaves(info.op(*arguments, **named))[0]
        return y, [each for each in tree_leaves((arguments, named)) if isinstance(each, torch.Tensor)]

    samples = [each for each in info.sample_inputs(device, torch.float32, requires_grad=True)]
    samples = [each for each in samples + [each.noncontiguous() for each in samples] if each.input.numel()]
    for sample in samples:
        given = tree_map(partial(as_type, dtype=torch.float32), ((sample.input, *sample.args), sample.kwargs))
        assert_same_twice_differentiated(run, given)
    assert served()["ours"] >= len(samples)
    enable(force=True)
    for case in info.error_inputs(device) if info.error_inputs_func else ():
        with pytest.raises(case.error_type, match=case.error_regex):
            info.op(case.sample_input.input, *case.sample_input.args, **case.sample_input.kwargs)


@on_both
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", NORM_MODULES)
def test_norm_modules(name, training, device, path, served):
    def run(sample, dtype):
        module, x = sample[0].to(device, dtype).train(training), as_type(sample[1], dtype)
        return module(x), [x, *module.parameters(), *module.buffers()]

    info = NORM_MODULES[name]
    for sample in info.module_inputs_func(info, device, torch.float32, requires_grad=True, training=training):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        if (x := sample.forward_input.args[0]).numel():
            assert_same_twice_differentiated(run, (module, x))
    assert served()["ours"]


def test_there_are_samples():
    assert len(NORM_OPERATORS) == 4 and len(NORM_MODULES) >= 7
    assert len(OPERATORS) >= 6 and len(MODULES) >= 12
