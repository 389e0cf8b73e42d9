"""PyTorch's own convolution samples give the same results, strides, gradients and errors under `enable`."""

import warnings

import pytest
import torch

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


def test_there_are_samples():
    assert len(OPERATORS) >= 6 and len(MODULES) >= 12
