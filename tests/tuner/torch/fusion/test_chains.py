"""What is fused, and what must not be."""

import random
import re
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tuner
from tests.tuner.torch.fusion.models import (
    SHAPE,
    assert_close,
    assert_same,
    fused,
    infer,
    network,
    with_statistics,
    written,
)

WHOLE_NETWORK = [
    "norm relu",
    "norm",
    "bias norm residual relu",
    "bias norm leaky_relu",
    "uneven bias norm silu",
    "scale bias gelu_tanh",
]


def test_every_kind_of_layer_is_one_call(epilogues):
    plain = network()
    ours = fused(plain)
    for _ in range(2):
        assert_same(plain, ours)
        assert epilogues() == WHOLE_NETWORK
    assert list(ours.state_dict()) == list(plain.state_dict())
    assert list(map(type, ours.modules())) == list(map(type, plain.modules()))


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        *[(nn.ReLU(in_place), "relu") for in_place in (False, True)],
        *[(nn.ReLU6(in_place), "relu6") for in_place in (False, True)],
        *[(nn.SiLU(in_place), "silu") for in_place in (False, True)],
        *[(nn.Hardswish(in_place), "hardswish") for in_place in (False, True)],
        *[(nn.LeakyReLU(0.3, in_place), "leaky_relu") for in_place in (False, True)],
        (nn.GELU(), "gelu"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Hardtanh(0, 5), ""),
        (nn.Mish(), ""),
    ],
)
def test_activations(layer, name, epilogues):
    plain = nn.Sequential(nn.Conv2d(4, 4, 1, bias=False), layer).eval()
    assert_same(plain, fused(plain), 10 * torch.randn(SHAPE))
    assert epilogues() == [name]


@pytest.mark.parametrize("axes", [1, 2, 3])
@pytest.mark.parametrize("kind", ["Conv", "ConvTranspose"])
def test_ranks(axes, kind, epilogues):
    layers = getattr(nn, f"{kind}{axes}d")(4, 6, 3, 2, 1), getattr(nn, f"BatchNorm{axes}d")(6), nn.ReLU()
    plain = with_statistics(nn.Sequential(*layers))
    assert_same(plain, fused(plain), torch.randn(2, 4, *[5] * axes))
    assert epilogues() == ["bias norm relu"]


def used_twice(self, x):
    y = self.conv(x)
    return self.bn(y) + y


def returns_an_intermediate(self, x):
    y = self.bn(self.conv(x))
    return {"before": y, "after": [y.relu(), None]}


def input_changed_meanwhile(self, x):
    y = self.conv(x)
    x.mul_(2)
    return y + x


def residual_changed_through_a_view(self, x):
    other = x + 1
    y = self.conv(x)
    other[:, 0].mul_(2)
    return y + other


def changed_through_einsum(self, x):
    """Its schema does not say that it may return a view."""
    other = x + 1
    y = self.conv(x)
    torch.einsum("nchw->nwhc", other).mul_(2)
    return y + other


def switches_the_device(self, x):
    with torch.device("meta"):
        nothing = torch.ones(1)
    return self.conv(x).relu() * (2 if nothing.is_cpu else 3)


def changed_through_a_view(self, x):
    y = self.conv(x)
    y[:, 0] = 1
    return y.relu()


def padded_input_changed_meanwhile(self, x):
    padded = F.pad(x, (0, 1, 0, 1))
    x.mul_(2)
    return self.unpadded(padded)


def adds_into_its_input(self, x):
    alias = x
    x += self.bn(self.conv(x))
    return alias


def activates_its_input_first(self, x):
    return self.bn(self.conv(x.relu_()))


def inspects_after_changing_its_input(self, x):
    y = self.conv(x.mul_(2))
    return y.relu() * y.shape[-1]


def spelled_out_norm(self, x):
    return ((self.conv(x) - self.channel) / self.channel * self.channel + self.channel).relu()


def counts_calls(self, x):
    self.count += 1
    return self.conv(x).relu() * self.count


def keeps_a_record(self, x):
    self.seen.append(1)
    return self.conv(x).relu() * len(self.seen)


def moves_a_buffer(self, x):
    self.channel[0].add_(1)
    return self.conv(x) * self.channel


CALLS = 0


def sets_a_global(self, x):
    global CALLS
    CALLS += 1
    return self.conv(x).relu()


def catches_errors(self, x):
    try:
        gain = float(self.channel[0])
    except TypeError:
        gain = 0
    return self.conv(x).relu() * gain


def loops(self, x):
    for _ in range(2):
        x = F.leaky_relu(self.conv(x) + x, 0.1)
    return x


CASES = {
    "used twice": (used_twice, ["bias", "batch-norm residual"]),
    "returns an intermediate": (returns_an_intermediate, ["bias norm"]),
    "input changed": (input_changed_meanwhile, ["bias"]),
    "residual changed": (residual_changed_through_a_view, ["bias"]),
    "residual made in place": (lambda self, x: self.conv(x) + x.sin().relu_(), ["bias residual"]),
    "changed through einsum": (changed_through_einsum, ["bias"]),
    "ordered results": (lambda self, x: OrderedDict(y=self.conv(x).relu()), ["bias relu"]),
    "value changed": (changed_through_a_view, ["bias"]),
    "padded input changed": (padded_input_changed_meanwhile, ["uneven bias"]),
    "adds into its input": (adds_into_its_input, ["bias norm"]),
    "activates its input": (activates_its_input_first, ["bias norm"]),
    "inspects after a change": (inspects_after_changing_its_input, ["bias relu"]),
    "spelled-out norm": (spelled_out_norm, ["bias"]),
    "divided and shifted": (
        lambda self, x: F.conv2d(x, self.conv.weight) / self.channel - self.channel,
        ["scale bias"],
    ),
    "scaled branch": (lambda self, x: self.conv(x) * 0.2 + x, ["scale bias residual"]),
    "scaled and transposed": (
        lambda self, x: F.conv_transpose2d(x, self.conv.weight[:, :3], groups=2).mul(-0.5).relu(),
        ["scale relu"],
    ),
    "loop": (loops, ["bias residual leaky_relu"] * 2),
    "residual first": (lambda self, x: F.silu(x + self.conv(x)), ["bias residual silu"]),
    "late residual": (
        lambda self, x: (x + F.silu(self.bn(self.conv(x)))) / 1,
        ["bias norm residual silu late"],
    ),
    "late in place": (lambda self, x: self.conv(x).relu_().add_(x).relu_(), ["bias residual relu late"]),
    "late into its input": (lambda self, x: x.add_(self.conv(x).relu()), ["bias relu"]),
    "two residuals": (lambda self, x: (self.conv(x) + x).relu() + x, ["bias residual relu"]),
    "late after a GEMM": (lambda self, x: F.conv2d(x, self.conv.weight[..., :1, :1]).relu() + x, ["relu"]),
    "the later layer takes the sum": (
        lambda self, x: (self.conv(x).relu() + self.conv(-x)).relu(),
        ["bias relu", "bias residual relu"],
    ),
    "late scale": (lambda self, x: ((x + self.conv(x)) / 2**0.5).relu(), ["bias residual late-scale"]),
    "late number first": (lambda self, x: -3 * (x + 0.2 * self.conv(x)), ["scale bias residual late-scale"]),
    "late reciprocal": (lambda self, x: 2 / (self.conv(x) + (x + 99)), ["bias residual"]),
    "late rounding": (lambda self, x: (self.conv(x) + x).div(2, rounding_mode="floor"), ["bias residual"]),
    "late division by zero": (lambda self, x: (self.conv(x) + x) / 0, ["bias residual"]),
    "late scale of an activation": (lambda self, x: (self.conv(x) + x).relu() / 2, ["bias residual relu"]),
    "two convolutions": (lambda self, x: self.conv(x) + self.conv(-x), ["bias", "bias residual"]),
    "added to itself": (lambda self, x: (y := self.conv(x)) + y, ["bias"]),
    "scaled residual": (lambda self, x: torch.add(self.conv(x), x, alpha=2), ["bias"]),
    "broadcast": (lambda self, x: (self.conv(x) + x.mean((2, 3), keepdim=True)).relu(), ["bias"]),
    "wider residual": (lambda self, x: self.conv(x) + x.double(), ["bias"]),
    "subtracted from": (lambda self, x: self.channel - self.conv(x), ["bias"]),
    "scale after a norm": (lambda self, x: self.bn(self.conv(x)) * self.channel, ["bias norm"]),
    "along the width": (lambda self, x: self.unpadded(x) * self.channel.flatten(), ["bias"]),
    "uneven padding": (lambda self, x: self.unpadded(F.pad(x, (0, 1, 2, 0))), ["uneven bias"]),
    "padding with ones": (lambda self, x: self.unpadded(F.pad(x, (0, 1), value=1)), ["bias"]),
    "batch statistics": (lambda self, x: F.batch_norm(self.conv(x), None, None, training=True), ["bias"]),
    "cropping": (lambda self, x: self.unpadded(F.pad(x, (-1, 1))), ["bias"]),
    "reflection": (lambda self, x: self.unpadded(F.pad(x, (0, 1, 0, 1), "reflect")), ["bias"]),
    "same": (lambda self, x: F.conv2d(x, self.conv.weight[..., :2], padding="same").relu(), ["uneven relu"]),
    "chunks": (lambda self, x: self.conv(torch.cat(x.chunk(2, 1)[::-1], 1)).relu(), ["bias relu"]),
    "branch on a type": (lambda self, x: self.conv(x).relu() if torch.is_tensor(x) else x, ["bias relu"]),
    "noise": (lambda self, x: self.conv(x).relu() + torch.empty(6).normal_(), ["bias relu"]),
    "dropout": (lambda self, x: F.dropout(self.conv(x).relu()), ["bias relu"]),
    "compared with None": (lambda self, x: self.conv(x).relu() * (x != None), ["bias relu"]),  # noqa: E711
    # The module's own code runs.
    "branch on a value": (lambda self, x: self.conv(x).relu() if x.sum() > 0 else -x, []),
    "unbatched": (lambda self, x: self.conv(x[0]).relu(), []),
    "switches the device": (switches_the_device, []),
    "counts calls": (counts_calls, []),
    "keeps a record": (keeps_a_record, []),
    "moves a buffer": (moves_a_buffer, []),
    "catches errors": (catches_errors, []),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("forward", "expected"), CASES.values(), ids=CASES)
def test_code(forward, expected, epilogues):
    plain = written(forward)
    ours, x = fused(plain), torch.randn(SHAPE)
    for sign in (1, -1, 1):
        results = []
        for model in (ours, plain):
            torch.manual_seed(2)
            results.append((infer(model, given := sign * x), given, model.state_dict()))
        assert_close(*results)
        assert epilogues() == expected


@pytest.mark.parametrize("device", ["cpu", "declined", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x, other: other + F.silu(self.bn(self.conv(x))),
        lambda self, x, other: (other + self.conv(x)) / -3,
    ],
)
def test_late_steps_keep_strides_nans_and_infinities(forward, layout, device, epilogues, monkeypatch):
    if is_declined := device == "declined":
        monkeypatch.setattr(tuner.torch.fused.Convolution, "by_convtune", lambda call, tensors: None)
    plain = written(forward).to("cpu" if is_declined else device)
    x, other = (torch.randn(SHAPE).to(plain.conv.weight.device, memory_format=layout) for _ in range(2))
    other[0, :3, 0, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    with torch.backends.cudnn.flags(True, allow_tf32=False):
        found, expected = infer(fused(plain), x, other), infer(plain, x, other)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True, check_stride=True)
    assert ["late" in parts for parts in epilogues()] == [True] * (not is_declined)


def test_recording_does_not_repeat_a_write_to_a_global():
    before = CALLS
    infer(fused(written(sets_a_global)), torch.randn(SHAPE))
    assert before + 1 == CALLS


def test_a_sum_keeps_the_layout_of_its_first_operand():
    plain = written(lambda self, x, other: other + self.conv(x))
    ours, x = fused(plain), torch.randn(SHAPE)
    for other in (x + 1, x.to(memory_format=torch.channels_last)):
        found, expected = infer(ours, x, other), infer(plain, x, other)
        assert_close(found, expected)
        assert found.stride() == expected.stride()


def test_an_expanded_operand_leaves_the_layout_to_the_convolution():
    plain = written(lambda self, x: x.mean((2, 3), keepdim=True).expand_as(x) + self.conv(x))
    x = torch.randn(SHAPE).to(memory_format=torch.channels_last)
    assert infer(fused(plain), x).stride() == infer(plain, x).stride()


def test_a_tensor_that_is_made_to_need_a_gradient():
    plain = written(lambda self, x: self.conv(x) + torch.ones(SHAPE, requires_grad=True))
    assert fused(plain.requires_grad_(False))(torch.randn(SHAPE)).requires_grad


@pytest.mark.parametrize("padding", ["same", "valid"])
def test_a_transposed_convolution_takes_no_named_padding(padding):
    plain = written(lambda self, x: F.conv_transpose2d(x, self.conv.weight, padding=padding).relu())
    with pytest.raises(TypeError, match="padding"):
        infer(fused(plain), torch.randn(SHAPE))


def test_operands_that_stop_fitting_the_recorded_chain():
    plain = written(lambda self, x, scale, other: (self.conv(x) * scale + other).relu())
    ours, x = fused(plain), torch.randn(SHAPE)
    for scale, other in [((1, 4, 1, 1), SHAPE), ((1, 1, 6, 1), SHAPE), ((1, 4, 1, 1), (2, 4, 1, 6))]:
        inputs = x, torch.randn(scale), torch.randn(other)
        assert_close(infer(ours, *inputs), infer(plain, *inputs))


CHAINS = {
    "steps": lambda self, x: (self.conv(x) * self.channel + self.channel).relu(),
    "shift": lambda self, x: self.conv(x) - self.channel,
    "norm": lambda self, x: self.bn(self.conv(x)).relu(),
}
MISFITS = {
    "one value": lambda tensor: tensor[:1],
    "two values": lambda tensor: tensor[:2],
    "another axis": lambda tensor: tensor[None],
    "another type": lambda tensor: tensor.double(),
}


@pytest.mark.parametrize("misfit", MISFITS)
@pytest.mark.parametrize("chain", CHAINS)
def test_a_tensor_that_stops_fitting_fares_as_in_pytorch(chain, misfit):
    for name in ("conv.weight", "conv.bias", "channel", "bn.weight", "bn.running_var"):
        plain, x = written(CHAINS[chain]), torch.randn(SHAPE)
        ours = fused(plain)
        assert_same(plain, ours, x)
        for model in (plain, ours):
            tensor = model.state_dict(keep_vars=True)[name]
            tensor.data = MISFITS[misfit](tensor.data)
        try:
            expected = infer(plain, x)
        except RuntimeError as error:
            with pytest.raises(RuntimeError, match=re.escape(str(error))):
                infer(ours, x)
        else:
            assert_close(infer(ours, x), expected)


def adds_where_it_fits(self, batch):
    y = self.conv(batch.x)
    return y + batch.skip if y.shape == batch.skip.shape else y


def adds_where_its_input_fits(self, batch):
    y = self.conv(batch.x)
    return y + batch.skip if (-batch.x).shape == batch.skip.shape else y


@pytest.mark.parametrize("forward", [adds_where_it_fits, adds_where_its_input_fits])
@pytest.mark.parametrize("shape", [(2, 4, 1, 1), (2, 4, 5, 5)], ids=["broadcasts", "does not"])
def test_a_branch_on_a_size_in_the_middle_of_a_chain(forward, shape):
    plain = written(forward)
    ours = fused(plain)
    for each in (SHAPE, shape):
        batch = SimpleNamespace(x=torch.randn(each), skip=torch.randn(SHAPE))
        assert_close(infer(ours, batch), infer(plain, batch))


def test_pytorchs_operations_run_where_convtune_declines(monkeypatch):
    monkeypatch.setattr(tuner.torch.fused.Convolution, "by_convtune", lambda call, tensors: None)
    plain = network()
    assert_same(plain, fused(plain))


def random_forward(seed):
    """Convolutions, views and in-place changes in any order, on any of the latest values."""
    steps = [
        *[lambda self, a, b: self.conv(a)] * 3,
        lambda self, a, b: self.unpadded(F.pad(a, (2, 0, 1, 1))),
        lambda self, a, b: self.bn(a),
        lambda self, a, b: a + b,
        lambda self, a, b: a.add_(b.clone()),
        lambda self, a, b: a.add_(self.conv(b)),
        lambda self, a, b: a * self.channel,
        lambda self, a, b: a.sub_(self.channel),
        lambda self, a, b: a.relu_(),
        lambda self, a, b: F.silu(a),
        lambda self, a, b: a.view(a.shape),
        lambda self, a, b: a.contiguous(),
    ]
    choose = random.Random(seed)
    plan = [(choose.choice(steps), choose.choice([1, 1, 1, 2, 3]), choose.randint(1, 4)) for _ in range(10)]

    def forward(self, x):
        values = [x + 0] * 4
        for step, first, second in plan:
            values.append(step(self, values[-first], values[-second]))
        return values[-1], values[-3]

    return forward


def test_random_code(epilogues):
    for seed in range(60):
        plain = written(random_forward(seed))
        assert_same(plain, fused(plain))
    assert {"bias norm", "bias residual", "bias relu", "uneven bias"} <= set(epilogues())


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("operation", [torch.mul, torch.div])
def test_a_scale_of_zero_or_infinity(operation, has_bias):
    plain = written(lambda self, x: operation(self.conv(x), self.channel) + self.channel.clamp(max=1))
    plain.channel[:2, 0, 0] = torch.tensor([0, torch.inf])
    plain.conv.bias = plain.conv.bias if has_bias else None
    assert_same(plain, fused(plain))


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["weight", "bias", "running_mean", "running_var"])
def test_a_norm_with_an_infinite_parameter(name, training, epilogues):
    plain, x = written(lambda self, x: self.bn(self.conv(x)).relu()).train(training), torch.randn(SHAPE)
    getattr(plain.bn, name).data[:2] = torch.tensor([torch.inf, -torch.inf])
    torch.testing.assert_close(infer(fused(plain), x), infer(plain, x), rtol=1e-4, atol=1e-4, equal_nan=True)
    assert epilogues()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("channels", [1, 4])
def test_a_result_of_one_channel_or_pixel_has_pytorchs_strides(channels, device):
    def forward(self, x):
        convolved = [self.conv(x).relu(), self.conv(x).relu_(), self.conv(x) + x, self.conv(x) * 0.5]
        normed = [self.bn(self.conv(x)), self.bn(x), self.bn(x).relu_(), F.group_norm(x, 1).relu_()]
        convolved.append(self.conv(x) + x.contiguous())
        return *convolved, *normed, F.normalize(x) * 2, self.conv(F.interpolate(x, scale_factor=2))

    plain = written(forward)
    plain.conv, plain.bn = nn.Conv2d(channels, channels, 3, padding=1), nn.BatchNorm2d(channels).eval()
    ours = fused(plain.to(device, memory_format=torch.channels_last))
    for size in [(3, 5), (3, 1), (1, 1)]:
        x = torch.empty(2, channels, *size, device=device, memory_format=torch.channels_last).normal_()
        assert [y.stride() for y in infer(ours, x)] == [y.stride() for y in infer(plain, x)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_value_for_each_image_and_channel_joins_a_group_norm(layout, device, looked_up):
    plain = written(lambda self, x, other: F.silu(F.group_norm(x + other, 2, self.bn.weight))).to(device)
    ours, x = fused(plain), torch.randn(SHAPE, device=device).to(memory_format=layout)
    for shape in [(2, 4, 1, 1), (1, 4, 1, 1), (2, 1, 1, 1), SHAPE]:  # one recording serves them all
        other = 3 * torch.randn(shape, device=device)
        torch.testing.assert_close(infer(ours, x, other), infer(plain, x, other), check_stride=shape != SHAPE)
    assert len([key for key in looked_up() if "shift" in key]) == 1


UPSAMPLINGS = {
    "doubled": lambda self, x: self.conv(F.interpolate(x, scale_factor=2.0)),
    "no padding": lambda self, x: self.unpadded(F.interpolate(x, scale_factor=(1, 4), mode="nearest-exact")),
    "padded after": lambda self, x: self.unpadded(F.pad(F.interpolate(x, scale_factor=2), (2, 2, 1, 1))),
    "to a size": lambda self, x: self.conv(F.interpolate(x, size=[2 * n for n in (x + 1).shape[2:]])),
    "between casts": lambda self, x: self.conv(F.interpolate(x.float(), scale_factor=2).type_as(x)),
    "volume": lambda self, x: F.conv3d(
        F.interpolate(x[:, :, None], scale_factor=2), self.conv.weight[:, :, None]
    ),
    "signal": lambda self, x: F.conv1d(F.interpolate(x[:, :, 0], scale_factor=2), self.conv.weight[:, :, 0]),
}
OTHER_UPSAMPLINGS = {
    "bilinear": lambda self, x: self.conv(F.interpolate(x, scale_factor=2, mode="bilinear")),
    "by a fraction": lambda self, x: self.conv(F.interpolate(x, scale_factor=1.5)),
    "to a size that may not be a multiple": lambda self, x: self.conv(F.interpolate(x, size=(12, 12))),
    "wide padding": lambda self, x: F.conv2d(F.interpolate(x, scale_factor=2), self.conv.weight, padding=3),
    "strided": lambda self, x: F.conv2d(F.interpolate(x, scale_factor=2), self.conv.weight, stride=2),
    "rounded": lambda self, x: self.conv(F.interpolate(x.half(), scale_factor=2).float()),
    "used twice": lambda self, x: self.conv(y := F.interpolate(x, scale_factor=2)) * y,
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", [*UPSAMPLINGS, *OTHER_UPSAMPLINGS])
def test_nearest_upsampling_becomes_a_transposed_convolution(name, layout):
    plain = written((UPSAMPLINGS | OTHER_UPSAMPLINGS)[name])
    ours = fused(plain)
    for shape in (SHAPE, (3, 4, 5, 7)):
        x = torch.randn(shape).to(memory_format=layout)
        found, expected = infer(ours, x), infer(plain, x)
        assert_close(found, expected)
        assert found.stride() == expected.stride()
    (problem,) = infer(tuner.torch.problems, ours, x)
    assert (problem.direction == "bwd-data") == (name in UPSAMPLINGS)
    gradients = [
        torch.autograd.grad(model(x).sin().sum(), [*model.parameters()], allow_unused=True)
        for model in (ours, plain)
    ]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)
    assert gradients[0][0] is None or gradients[0][0].is_contiguous() or not gradients[1][0].is_contiguous()


def test_random_code_with_channels_last_inside(channels_last_inside, looked_up):
    for seed in range(60):
        plain, x = written(random_forward(seed)), torch.randn(SHAPE)
        found, expected = infer(fused(plain), x), infer(plain, x)
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, check_stride=True)
    assert {key.split("-")[2] for key in looked_up() if key.startswith("fwd")} == {"NHWC"}


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_concatenation_and_padding_are_one_copy(layout, mode):
    plain = written(
        lambda self, x, cache: self.unpadded(F.pad(torch.cat([cache, x], -2), (2, 1, 0, 3), mode))
    )
    ours, x = fused(plain), torch.randn(SHAPE).to(memory_format=layout)
    infer(ours, x, x[:, :, :2] + 1)
    with torch.profiler.profile() as profile:
        found = infer(ours, x, x[:, :, :1] + 1)
    assert not {"aten::cat", "aten::pad"} & {event.name for event in profile.events()}
    torch.testing.assert_close(
        found, infer(plain, x, x[:, :, :1] + 1), rtol=1e-4, atol=1e-4, check_stride=True
    )
    with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
        infer(ours, x, x[:1, :, :2] + 1)


def video_norm(self, x):
    y = F.normalize(x.float(), dim=1).to(x.dtype) * 2.0 * self.channel + 0.0
    return F.silu(y).permute(0, 2, 1, 3).view(-1) if self.count else self.conv(F.silu(y))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_viewed", [False, True])
def test_a_norm_over_each_pixel(is_viewed, dtype, epilogues):
    plain, x = written(video_norm).to(dtype), torch.randn(2, 6, 4, 6, dtype=dtype).transpose(1, 2)
    plain.count, tolerance = is_viewed, 1e-4 if dtype is torch.float32 else 0.03
    torch.testing.assert_close(infer(fused(plain), x), infer(plain, x), rtol=tolerance, atol=tolerance)
    assert epilogues()[0] == "pixel-norm silu"


def changed_after_a_view(self, x):
    y = F.instance_norm(x).relu()
    flat = y.view(-1)
    y += 1
    return flat, self.conv(y)


@pytest.mark.parametrize(
    "forward",
    [
        changed_after_a_view,
        lambda self, x: F.instance_norm(x).relu(),
        lambda self, x: (self.conv(F.instance_norm(x).relu()) * 2).view(-1),
        lambda self, x: F.dropout(F.group_norm(x, 2).relu()),
    ],
)
def test_nobody_sees_a_layout_that_differs_from_pytorchs(forward, epilogues):
    plain, x, results = written(forward), torch.randn(SHAPE).to(memory_format=torch.channels_last), []
    for model in (fused(plain), plain):
        torch.manual_seed(0)
        results.append(infer(model, x))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_stride=True)
    assert epilogues()[0].endswith("-norm relu")
