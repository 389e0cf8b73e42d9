"""`fuse=True` never changes what a model computes, and `problems` foresees every lookup."""

import copy

import pytest
import torch
from torch import nn

import tuner
from tuner.torch import convert, problems

SHAPE = (2, 4, 6, 6)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.Conv2d(4, 8, 1)
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(4), nn.BatchNorm2d(8), nn.ReLU(inplace=True)
        self.shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, bias=False), nn.BatchNorm2d(8, affine=False))

    def forward(self, x):
        out = self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x)))))
        out += self.shortcut(x)
        return self.relu(out)


def network():
    tail = (
        nn.ConvTranspose2d(8, 4, 2, 2, groups=2),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.Conv2d(4, 2, 3),
        nn.SiLU(),
    )
    return with_statistics(nn.Sequential(Block(), *tail))


def with_statistics(model):
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            for tensor in (module.running_mean, module.running_var, *module.parameters()):
                tensor.detach().uniform_(0.5, 1.5)
    return model.eval()


def fused(model):
    return convert(copy.deepcopy(model), fuse=True, force=True)


def epilogues(found):
    return [(each.bias, each.residual, each.activation) for each in found]


def assert_same(before, after, x=None):
    x = torch.randn(SHAPE) if x is None else x
    with torch.no_grad():
        torch.testing.assert_close(after(x.clone()), before(x.clone()), rtol=1e-4, atol=1e-4)


def test_inference_folds_and_fuses():
    model, x = network(), torch.randn(SHAPE)
    with torch.inference_mode():
        found = problems(model, x, fuse=True)
    plain, full = (True, False, None), (True, True, "relu")
    assert epilogues(found) == [(True, False, "relu"), plain, full, plain, (True, False, "silu")]
    after = fused(model)
    assert list(after.state_dict()) == list(model.state_dict())
    with torch.profiler.profile() as profile, torch.no_grad():
        after(x)
    assert not [event for event in profile.events() if "batch_norm" in event.name]
    assert_same(model, after), assert_same(model, copy.deepcopy(after))
    assert problems(copy.deepcopy(after), x) == problems(after, x)


@pytest.mark.parametrize("training", [False, True])
def test_gradients(training):
    before = network().train(training)
    after, x = fused(before), torch.randn(SHAPE)
    gradients = [
        torch.autograd.grad(each(x).sin().sum(), list(each.parameters())) for each in (before, after)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert_same(before.eval(), after.eval())


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[0].conv1.weight.detach().mul_(2),
        lambda model: (model[0].bn1.running_var.data.mul_(2), model.eval()),
        lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}),
        lambda model: model.half().float(),
        lambda model: model[0].bn2.train(),
        lambda model: model[0].conv1.register_forward_hook(lambda module, inputs, y: -y),
        lambda model: model[0].shortcut.append(nn.Tanh()),
        lambda model: setattr(model[0], "relu", nn.Tanh()),
        lambda model: setattr(model[0].conv1, "padding_mode", "reflect"),
        lambda model: vars(model[0].conv1).update(padding=(2, 2), dilation=(2, 2)),
    ],
)
def test_a_model_that_changes_after_fusing(change):
    before = network()
    after = fused(before)
    assert_same(before, after)
    change(before), change(after)
    assert_same(before, after)


def test_inputs_that_change_between_calls():
    before = network()
    after, x = fused(before), torch.randn(3, 4, 6, 12)
    for each in (x, x[:2], x[..., ::2], x[..., :6], x.to(memory_format=torch.channels_last), x[:0], x):
        assert_same(before, after, each)
        with torch.no_grad():
            torch.testing.assert_close(after(each), before(each), rtol=1e-4, atol=1e-4)
    with torch.autocast("cpu"), torch.no_grad():
        assert after(x).dtype == after(x.bfloat16()).dtype == torch.bfloat16
    assert_same(before, after, x)


def test_settings_that_change_between_calls(looked_up):
    model, x = fused(with_statistics(Block())), torch.randn(SHAPE)
    with torch.no_grad():
        model(x)
        with torch.backends.cudnn.flags(deterministic=True):
            model(x)
        assert sum("deterministic" in key for key in set(looked_up())) == 3
        with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError):
            model(x)
        assert len(problems(model, x)) == 3


class Written(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.gain, self.seen = 1.0, []


def used_twice(self, x):
    y = self.conv(x)
    return self.bn(y) + y


def input_changed_meanwhile(self, x):
    y = self.conv(x)
    x.mul_(2)
    return y + x


def adds_into_an_alias(self, x):
    alias = x
    x += self.bn(self.conv(x))
    return alias


def broadcasts(self, x):
    mean = x.mean((2, 3), keepdim=True)
    return (self.conv(x) + mean).relu()


def branches_on_values(self, x):
    return self.conv(x).relu() if x.sum() > 0 else -x


def branches_on_types(self, x):
    return self.conv(x).relu() if isinstance(x, torch.Tensor) else self.conv(x).relu() + 1


def has_an_optional_input(self, x, mask=None):
    y = self.conv(x).relu()
    return y if mask is None else y * mask


def keeps_a_record(self, x):
    self.seen.append(1)
    return self.conv(x).relu() * len(self.seen)


def draws_noise(self, x):
    return self.conv(x).relu() + torch.empty(6).normal_()


def approximates(self, x):
    return nn.functional.gelu(self.conv(x), approximate="tanh")


def reads_a_setting(self, x):
    return self.conv(x).relu() * self.gain


@pytest.mark.parametrize(
    "forward",
    [
        used_twice,
        input_changed_meanwhile,
        adds_into_an_alias,
        broadcasts,
        branches_on_values,
        branches_on_types,
        has_an_optional_input,
        keeps_a_record,
        draws_noise,
        approximates,
        reads_a_setting,
    ],
)
def test_code_that_must_not_be_fused_naively(forward):
    before = with_statistics(type("Model", (Written,), {"forward": forward})())
    after, x = fused(before), torch.randn(SHAPE)
    for sign in (1, -1):
        results = []
        for model in (before, after):
            torch.manual_seed(2)
            results.append(model(sign * x))
            model.gain = 3.0
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5)


def test_a_fused_model_compiles_to_one_graph(looked_up):
    model = network()
    assert_same(model, torch.compile(fused(model), backend="aot_eager", fullgraph=True))
    assert any("residual-relu" in key for key in looked_up())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("fuse", [False, True])
def test_problems_are_exactly_the_lookups_and_leave_no_trace(training, fuse, looked_up):
    model, x = network().train(training).to(memory_format=torch.channels_last), torch.randn(SHAPE)
    model[0].conv2.weight.requires_grad_(False)
    classes, state, random = (
        list(map(type, model.modules())),
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
    )
    with torch.autocast("cpu", torch.bfloat16):
        found = problems(model, x, fuse=fuse)
    torch.testing.assert_close((model.state_dict(), torch.get_rng_state()), (state, random), rtol=0, atol=0)
    assert list(map(type, model.modules())) == classes and not looked_up()
    assert all(parameter.grad is None for parameter in model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        y = convert(model, fuse=fuse, force=True)(x)
    if training:
        y.sum().backward()
    assert {problem.key for problem in found} == looked_up()
