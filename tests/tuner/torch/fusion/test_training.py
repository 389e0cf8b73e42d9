"""A fused model trains as its plain twin does."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import tuner
from tests.tuner.torch.fusion.models import SHAPE, Block, fused, written
from tuner.torch import fused_norm

NORMS = {
    "batch": lambda: nn.BatchNorm2d(4, momentum=0.3),
    "plain batch": lambda: nn.BatchNorm2d(4, affine=False, track_running_stats=False),
    "averaging batch": lambda: nn.BatchNorm2d(4, momentum=None),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "plain instance": lambda: nn.InstanceNorm2d(4),
    "tracking instance": lambda: nn.InstanceNorm2d(4, track_running_stats=True),
    "group": lambda: nn.GroupNorm(2, 4),
}
ACTIVATIONS = [nn.ReLU(), nn.ReLU(True), nn.SiLU(True), nn.LeakyReLU(0.2, True), nn.GELU(), nn.Identity()]


class Unit(nn.Module):
    def __init__(self, norm, activation, adds=False, drops=0.0):
        super().__init__()
        self.conv, self.norm, self.activation = nn.Conv2d(4, 4, 3, padding=1, bias=False), norm, activation
        self.adds, self.drop = adds, nn.Dropout(drops)
        for parameter in norm.parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)

    def forward(self, x):
        y = self.norm(self.conv(x))
        if self.adds:
            y += x
        return self.drop(self.activation(y))


def assert_near(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-3, atol=2e-4)


def loss_of(y):
    return (y * torch.linspace(-1, 2, y.numel(), device=y.device).view(y.shape)).sin().mean()


def plain_step(model, x):
    loss_of(y := model(x)).backward()
    return y


def checkpointed(is_reentrant):
    def step(model, x):
        loss_of(y := model[-1](checkpoint(model[0], x, use_reentrant=is_reentrant))).backward()
        return y

    return step


def with_a_gradient_penalty(model, x):
    (gradient,) = torch.autograd.grad(loss_of(y := model(x)), x, create_graph=True)
    (100 * gradient.square().sum()).backward()
    return y


def twice(model, x):
    loss = loss_of(y := model(model(x)))
    loss.backward(retain_graph=True)
    loss.backward()
    return y


def counted_backward(model, x):
    loss = loss_of(y := model(x))
    with FlopCounterMode(display=False):
        loss.backward()
    return y


def batched_gradients(model, x):
    if not model[0].conv.weight.is_contiguous():  # PyTorch's own group norm fails then
        return None
    y = model(x)
    return torch.autograd.grad(y, x, torch.stack([y, -2 * y]).detach().cos(), is_grads_batched=True)


def without_gradients(model, x):
    with torch.no_grad():
        return model(x)


STEPS = [plain_step, checkpointed(False), checkpointed(True), with_a_gradient_penalty, twice]
STEPS += [counted_backward, batched_gradients, without_gradients]


def outcome(step, model, x):
    torch.manual_seed(3)
    model.zero_grad()
    result = step(model, x := x.clone().requires_grad_())
    return (
        result,
        x.grad,
        [parameter.grad for parameter in model.parameters()],
        model.state_dict(),
        torch.rand(1),
    )


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("name", ["batch", "plain batch", "instance", "plain instance", "group"])
def test_a_norm_is_one_call_each_way(name, adds, epilogues, served):
    plain, x = Unit(NORMS[name](), nn.SiLU(), adds), torch.randn(SHAPE)
    assert_near(outcome(plain_step, fused(plain), x), outcome(plain_step, plain, x))
    assert epilogues() == [f"{name.split()[-1]}-norm{' residual' * adds} silu"]
    assert served()["ours"] == 2 + 3  # and the convolution's three


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("seed", range(10))
def test_random_training(seed, device, epilogues):
    choose, units = random.Random(seed), []
    for name in ("batch", *choose.choices(list(NORMS), k=2))[:: choose.choice([1, -1])]:
        units.append(
            Unit(NORMS[name](), choose.choice(ACTIVATIONS), choose.random() < 0.5, choose.choice([0, 0.2]))
        )
    layout = choose.choice([torch.contiguous_format, torch.channels_last])
    plain = nn.Sequential(*units).to(device, memory_format=layout)
    ours = fused(plain)
    optimisers = [torch.optim.SGD(model.parameters(), 0.1) for model in (ours, plain)]
    for step in [plain_step, *choose.choices(STEPS, k=6)]:
        x = torch.randn(choose.choice([SHAPE, (3, 4, 5, 7)]), device=device).to(memory_format=layout)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            assert_near(outcome(step, ours, x), outcome(step, plain, x))
        is_training, frozen = choose.random() < 0.7, choose.randrange(12)
        for model, optimiser in zip((ours, plain), optimisers, strict=True):
            optimiser.step()
            for index, parameter in enumerate(model.train(is_training).parameters()):
                parameter.requires_grad_(index != frozen)
    assert any("-norm" in call for call in epilogues())


@pytest.mark.parametrize("missing", ["fwd", "bwd"])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU(), nn.Identity()])
def test_either_kernel_may_be_missing(missing, activation, monkeypatch):
    call = fused_norm.Norm._call
    monkeypatch.setattr(
        fused_norm.Norm,
        "_call",
        lambda norm, way, names: (lambda *_: None) if way == missing else call(norm, way, names),
    )
    plain, x = Unit(NORMS["batch"](), activation, adds=True), torch.randn(SHAPE)
    ours, hooked = fused(plain), []
    ours.norm.weight.register_hook(hooked.append)
    for _ in range(2):
        assert_near(outcome(plain_step, ours, x), outcome(plain_step, plain, x))
    assert len(hooked) == 2


def test_volumes_train_channels_last_inside(channels_last_inside, looked_up):
    layers = nn.Conv3d(2, 4, 3, bias=False), nn.InstanceNorm3d(4, affine=True), nn.SiLU(), nn.Conv3d(4, 3, 2)
    plain, x = nn.Sequential(*layers), torch.randn(2, 2, 5, 5, 5)
    found, expected = outcome(plain_step, fused(plain), x), outcome(plain_step, plain, x)
    torch.testing.assert_close(found, expected, rtol=2e-3, atol=2e-4, check_stride=True)
    assert all("HWC" in key for key in looked_up())
    ours, x = fused(plain), x.requires_grad_()
    assert all(
        gradient.is_contiguous() for gradient in torch.autograd.grad(ours(x).sum(), [x, *ours.parameters()])
    )


def test_cudnn_does_not_search_for_a_form_that_only_a_program_has(monkeypatch):
    model = fused(written(lambda self, x: self.conv(F.interpolate(x, scale_factor=2))))
    switches, switch = [], torch._C._set_cudnn_benchmark
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        monkeypatch.setattr(
            torch._C, "_set_cudnn_benchmark", lambda value: switches.append(value) or switch(value)
        )
        for _ in range(2):
            plain_step(model, torch.randn(SHAPE))
        assert switches == [False, True] * 2 and torch.backends.cudnn.benchmark


def test_the_block_before_a_pooling_leaves_its_activation_to_pytorch(epilogues):
    plain_step(fused(nn.Sequential(Block(), nn.Conv2d(8, 4, 1))), x := torch.randn(SHAPE))
    assert epilogues()[-1] == "batch-norm residual relu"
    plain_step(fused(nn.Sequential(Unit(NORMS["batch"](), nn.ReLU(), adds=True), nn.AdaptiveAvgPool2d(1))), x)
    assert epilogues() == ["batch-norm residual"]


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.SiLU()])
def test_what_a_job_checks_the_backward_kernel_against(activation, monkeypatch):
    def checked(norm, saved, dy):
        pairs.append(
            (norm._backward((*saved, dy)), norm._backward_by_pytorch([t.double() for t in (*saved, dy)]))
        )
        return gradients(norm, saved, dy)

    pairs, gradients = [], fused_norm.Norm.gradients
    monkeypatch.setattr(fused_norm.Norm, "gradients", checked)
    plain_step(fused(Unit(NORMS["group"](), activation, adds=True)), torch.randn(SHAPE, requires_grad=True))
    ((ours, theirs),) = pairs
    assert_near(list(ours), [gradient.float() for gradient in theirs])


def test_a_norm_that_runs_twice_moves_its_statistics_in_order():
    plain = written(lambda self, x: (self.bn(self.conv(x)) + self.bn(3 * x + 1)).relu()).train()
    assert_near(outcome(plain_step, fused(plain), x := torch.randn(SHAPE)), outcome(plain_step, plain, x))


def changes_what_a_kernel_would_save(self, x):
    skip = x + 1
    y = F.silu(F.group_norm(self.conv(x), 2) + skip)
    skip += y
    return skip


def test_a_residual_may_be_changed_afterwards():
    plain, x = written(changes_what_a_kernel_would_save), torch.randn(SHAPE)
    assert_near(outcome(plain_step, fused(plain), x), outcome(plain_step, plain, x))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["batch", "instance", "group"])
def test_autocast_keeps_pytorchs_types(name, device, epilogues):
    def step(model, x):
        with torch.autocast(device, torch.bfloat16):
            y = model(x)
        loss_of(y.float()).backward()
        return y, model[0].conv.weight.grad

    exact = nn.Sequential(Unit(NORMS[name](), nn.SiLU()), Unit(NORMS[name](), nn.SiLU())).to(device)
    x = torch.randn(SHAPE, device=device)
    ours, theirs = step(fused(exact), x), step(copy.deepcopy(exact), x)
    assert epilogues() == [f"{name}-norm silu"] * 2
    expected = plain_step(exact, x), exact[0].conv.weight.grad
    for found, pytorchs, right in zip(ours, theirs, expected, strict=True):
        assert found.dtype is pytorchs.dtype and (found - right).norm() <= 2 * (pytorchs - right).norm()


def test_a_norm_between_casts_reads_and_writes_half_precision():
    model = written(lambda self, x: F.silu(F.group_norm(x.float(), 2, self.bn.weight).type(x.dtype)))
    x = torch.randn(SHAPE, dtype=torch.bfloat16, requires_grad=True)
    assert [(problem.dtype, problem.out_dtype) for problem in tuner.torch.problems(model, x, fuse=True)] == [
        ("bf16", None)
    ]
    torch.testing.assert_close(
        *[outcome(plain_step, m, x.detach()) for m in (fused(model), model)], rtol=0.03, atol=0.03
    )


def test_a_survey_lists_what_a_step_looks_up(looked_up):
    model, x = Block(), torch.randn(SHAPE)
    found = tuner.torch.problems(model, x, fuse=True)
    assert not looked_up() and model.bn1.num_batches_tracked == 0
    fused(model)(x).square().sum().backward()
    assert {problem.key for problem in found} == looked_up()
