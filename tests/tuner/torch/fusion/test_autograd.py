"""What autograd lets a plain model and its caller do, a fused one allows too, with the same gradients."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.tuner.torch.fusion.models import SHAPE, fused, written
from tests.tuner.torch.fusion.test_training import (
    NORMS,
    Unit,
    assert_near,
    loss_of,
    outcome,
    plain_step,
    with_a_gradient_penalty,
)
from tuner.torch import fused_norm


def assert_twins(forward, step=plain_step, layout=torch.contiguous_format):
    plain, x = written(forward).train(), torch.randn(SHAPE).to(memory_format=layout)
    found, expected = outcome(step, fused(plain), x), outcome(step, plain, x)
    assert_near(found, expected)
    assert found[0].stride() == expected[0].stride()


def fills_by_index(self, x):
    canvas = torch.zeros(SHAPE)
    canvas[:, :, 1:5, 1:5] = self.unpadded(x)
    return self.bn(canvas).relu()


def adds_to_a_slice(self, x):
    skip = torch.zeros(SHAPE)
    skip[:, :2].add_(x[:, 2:])
    return (self.bn(self.conv(x)) + skip).relu()


def keeps_an_older_view(self, x):
    total = torch.zeros(SHAPE)
    view = total.view(SHAPE)
    total += self.conv(x)
    return self.bn(view).relu()


@pytest.mark.parametrize("forward", [fills_by_index, adds_to_a_slice, keeps_an_older_view])
def test_a_write_gives_a_tensor_a_gradient(forward, epilogues):
    assert_twins(forward)
    assert epilogues()


def test_a_returned_feature_has_its_whole_gradient():
    def forward(self, x):
        feature = F.instance_norm(self.conv(x)).relu()
        return feature, self.bn(feature).sin().mean((2, 3))

    def step(model, x):
        feature, scores = model(x)
        return torch.autograd.grad(scores.sum() + feature.sum(), feature)[0].contiguous()

    assert_twins(forward, step, torch.channels_last)


def changes_what_was_upsampled(self, x):
    small = 2 * x
    return self.conv(F.interpolate(small, scale_factor=2)) + small.relu_().mean()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: F.silu(self.bn(2 * x) + x),
        lambda self, x: self.conv(F.interpolate(x, scale_factor=2)),
        changes_what_was_upsampled,
        lambda self, x: F.group_norm(x.detach(), 2) + self.conv(2 * x),
    ],
)
def test_what_pytorch_does_not_save_may_be_changed(forward):
    def step(model, x):
        y = model(x := x + 1)
        x += 1
        loss_of(y).backward()
        return y

    assert_twins(forward, step)


def test_a_computed_bias_may_be_changed_before_a_second_derivative():
    def forward(self, x):
        y = F.silu(F.group_norm(x, 2, self.bn.weight, bias := 2 * self.bn.bias))
        return y + bias.mul_(3).mean()

    assert_twins(forward, with_a_gradient_penalty)


def test_an_input_that_pytorch_would_cast_may_be_changed():
    def step(model, x):
        y = model(x := x.bfloat16())
        x += 1
        loss_of(y).backward()
        return y

    plain, x = written(lambda self, x: self.conv(F.group_norm(x.float(), 2).relu())), torch.randn(SHAPE)
    found, expected = outcome(step, fused(plain), x), outcome(step, plain, x)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize(
    ("name", "activation", "adds"),
    [("batch", nn.ReLU(), False), ("group", nn.SiLU(), True), ("instance", nn.Identity(), True)],
)
def test_parameters_change_before_the_backward_pass(name, activation, adds, has_kernel, device, monkeypatch):
    def step(model, x):
        y = model(x)
        model.norm.weight.data.sub_(1)
        model.norm.bias.detach().neg_()  # autograd sees this one, and allows it
        loss_of(y).backward()
        return y

    if not has_kernel:
        monkeypatch.setattr(fused_norm, "_is_transformed", lambda dy: True)
    plain, x = Unit(NORMS[name](), activation, adds).to(device), torch.randn(SHAPE, device=device)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_near(outcome(step, fused(plain), x), outcome(step, plain, x))


@pytest.mark.parametrize("activation", [F.relu, F.silu])
def test_running_statistics_move_before_a_backward_pass_in_eval_mode(activation):
    def step(model, x):
        y = model.eval()(x)
        loss_of(y + model.train()(3 * x + 1)).backward()
        return y

    assert_twins(lambda self, x: activation(self.bn(self.conv(x))), step)


class StopsGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: None)


def test_no_gradient_is_not_a_gradient_of_zero():
    assert_twins(
        lambda self, x: self.bn(self.conv(x)).relu(),
        lambda model, x: plain_step(lambda x: StopsGradient.apply(model(x)), x),
    )


@pytest.mark.parametrize("norm", [lambda x: F.group_norm(x, 2), F.instance_norm])
@pytest.mark.parametrize("index", [..., (..., None)])
def test_a_norm_of_transposed_tokens_has_pytorchs_strides_and_dropout(norm, index):
    assert_twins(lambda self, x: F.dropout(norm(x.flatten(2).transpose(1, 2)[index]).relu()))


def test_a_call_that_raises_counts_only_the_norms_that_it_reached():
    model = fused(nn.Sequential(nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4)))
    model(torch.randn(SHAPE))
    with pytest.raises(RuntimeError):
        model(torch.randn(2, 4, 2, 2))
    assert [model[index].num_batches_tracked for index in (0, 2)] == [2, 1]


@pytest.mark.parametrize("fails", [False, True])
def test_a_backward_pass_leaves_cudnns_search_as_it_was(fails):
    model = fused(written(lambda self, x: self.conv(F.interpolate(x, scale_factor=2))))
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        y = model(torch.randn(SHAPE))
        torch.backends.cudnn.benchmark = fails
        if fails:
            y.grad_fn.register_prehook(lambda _: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                y.sum().backward()
        else:
            y.sum().backward()
        del y
        gc.collect()
        assert torch.backends.cudnn.benchmark is fails


def test_gradients_that_are_enabled_in_inference_mode(epilogues):
    def step(model, x):
        with torch.inference_mode(), torch.enable_grad():
            model(x)
        return plain_step(model, x)

    assert_twins(lambda self, x: self.bn(self.conv(x)).relu(), step)
    assert epilogues() == ["batch-norm relu"]


def test_a_cast_of_an_eval_mode_norms_relu_may_be_changed():
    def forward(self, x):
        return self.bn(x.bfloat16().float()).relu().bfloat16().add_(1).float()

    plain, x = written(forward), torch.randn(SHAPE)
    found, expected = outcome(plain_step, fused(plain), x), outcome(plain_step, plain, x)
    torch.testing.assert_close(found, expected, rtol=0.02, atol=1e-3)
