"""Norms under the dispatcher give PyTorch's results, strides, statistics and errors, on either device."""

import contextlib
import copy
import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tuner
from tuner.runtime import dispatch
from tuner.torch import disable, enable

pytestmark = pytest.mark.usefixtures("path")
on_both = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
LIMITS = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

LAYERS = {
    "batch": (partial(nn.BatchNorm2d, 8), (3, 8, 5, 4)),
    "batch, no axes": (partial(nn.BatchNorm1d, 8), (6, 8)),
    "batch, 1-D, cumulative": (partial(nn.BatchNorm1d, 8, momentum=None), (3, 8, 7)),
    "batch, 3-D, plain": (
        partial(nn.BatchNorm3d, 8, affine=False, track_running_stats=False),
        (2, 8, 3, 2, 5),
    ),
    "batch, one pixel": (partial(nn.BatchNorm2d, 8), (6, 8, 1, 1)),
    "batch, one channel": (partial(nn.BatchNorm2d, 1), (3, 1, 5, 4)),
    "instance": (partial(nn.InstanceNorm2d, 8, affine=True, track_running_stats=True), (3, 8, 5, 4)),
    "group": (partial(nn.GroupNorm, 2, 8), (3, 8, 5, 4)),
    "group, one image": (partial(nn.GroupNorm, 8, 8), (1, 8, 5, 4)),
    "group, four axes": (partial(nn.GroupNorm, 4, 8, affine=False), (2, 8, 2, 3, 2, 2)),
}


def laid_out(tensor, channels_last):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    return (
        tensor.to(memory_format=formats[tensor.dim()])
        if channels_last and tensor.dim() in formats
        else tensor
    )


@contextlib.contextmanager
def served_by(is_ours):
    enable(force=True) if is_ours else disable()
    try:
        yield
    finally:
        disable()


def steps(layer, x, dy, forward_is_ours, backward_is_ours):
    """Three in training, so that calls are warm and a cumulative average moves, and two in eval mode."""
    layer, results = copy.deepcopy(layer), []
    for step in range(5):
        given = (x + step).requires_grad_()
        with served_by(forward_is_ours):
            y = layer.train(step < 3)(given)
        with served_by(backward_is_ours):
            results += [y, *torch.autograd.grad(y, [given, *layer.parameters()], dy)]
    return [*results, *layer.buffers()]


def assert_same(found, expected, dtype):
    for at, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        described = [
            (t.shape, t.dtype, [step for size, step in zip(t.shape, t.stride(), strict=True) if size > 1])
            for t in (ours, theirs)
        ]
        assert described[0] == described[1], f"result {at}"
        assert (ours.double() - theirs).norm() <= LIMITS[dtype] * theirs.double().norm()


@on_both
@pytest.mark.parametrize("name", LAYERS)
def test_every_mix_of_forward_and_backward_passes(name, device, served):
    make, shape = LAYERS[name]
    dtypes = [(torch.float32,) * 2, (torch.bfloat16,) * 2, (torch.float16, torch.float32)]
    layouts = [(False, False), (True, True), (True, False), (False, True)]
    for (dtype, parameter_dtype), (x_is_last, dy_is_last) in itertools.product(dtypes, layouts):
        if device == "cuda" and name.startswith("group"):
            parameter_dtype = dtype
        layer = make().to(device, parameter_dtype)
        for parameter in layer.parameters():
            nn.init.uniform_(parameter, 0.5, 2)
        x, dy = (laid_out(torch.randn(shape).to(device, dtype), last) for last in (x_is_last, dy_is_last))
        expected = steps(layer, x, dy, False, False)
        for sides in [(True, True), (True, False), (False, True)]:
            before = served()["ours"]
            assert_same(steps(layer, x, dy, *sides), expected, dtype)
            assert served()["ours"] - before >= 3 * sum(sides)


@on_both
def test_operators_return_pytorchs_statistics(device):
    x, vectors = torch.randn(3, 8, 5, 4, device=device), torch.rand(4, 8, device=device) + 0.5
    calls = [partial(torch.native_group_norm, x, *vectors[:2], 3, 8, 20, 2, 1e-5)]
    for run in [torch.native_batch_norm, *[torch.cudnn_batch_norm] * (device == "cuda")]:
        calls += [partial(run, x, *vectors.clone(), training, 0.0, 1e-5) for training in (False, True)]
    for call in calls:
        expected = call()
        with served_by(True):
            for _ in range(2):
                assert_same(call(), expected, torch.float32)


def test_a_warm_norm_stays_in_c_while_its_momentum_changes(path, monkeypatch):
    visits, serve = [], dispatch.serve
    monkeypatch.setattr(dispatch, "serve", lambda *arguments: visits.append(1) or serve(*arguments))
    layer, x = nn.BatchNorm2d(4, momentum=None), torch.randn(2, 4, 3, 3, requires_grad=True)
    enable(force=True)
    for _ in range(4):
        layer(x).backward(x)
        layer(x.detach().double().requires_grad_().float())
        F.group_norm(x.double(), 2).backward(x)  # which stays with PyTorch
    assert len(visits) == (4 if path == "c" else 20)


@on_both
def test_errors_are_pytorchs(device):
    x, four, five = (torch.rand(shape, device=device) for shape in [(2, 4, 3), 4, 5])
    for call in [
        partial(F.batch_norm, x, five, five),
        partial(F.batch_norm, x, None, None, four.double(), training=True),
        partial(F.group_norm, x, 3),
        partial(F.group_norm, x, 2, five),
        partial(F.group_norm, x.long(), 2),
    ]:
        with pytest.raises(Exception) as expected:
            call()
        for _ in range(2):
            with served_by(True), pytest.raises(expected.type) as found:
                call()
            assert str(found.value) == str(expected.value)


def test_running_statistics_that_are_lazy_clones_part_from_their_source():
    source, x = torch.zeros(4), torch.ones(2, 4, 3)
    enable(force=True)
    for _ in range(2):
        F.batch_norm(x, mean := source._lazy_clone(), torch.ones(4), training=True, momentum=0.5)
        assert (source == 0).all() and (mean == 0.5).all()


def test_a_norm_without_a_record_stays_with_pytorch_in_db_only(served):
    enable(force=True)
    with tuner.options(find_mode="db-only"):
        F.group_norm(torch.randn(2, 4, 3), 2)
    assert served() == {"pytorch": 1}


def test_lists_hold_norms_but_not_standardised_weights():
    class Standardised(nn.Conv2d):
        def forward(self, x):
            w = F.batch_norm(self.weight.view(1, 4, -1), None, None, training=True).view_as(self.weight)
            return F.conv2d(x, w)

    model = nn.Sequential(Standardised(3, 4, 3), nn.GroupNorm(2, 4))
    placed = tuner.torch.placements(model, torch.randn(2, 3, 5, 5))
    found = [(each.layer, each.problem.direction) for each in placed if each.problem.operation == "norm"]
    assert found == [("1", "fwd"), ("1", "bwd")]


@pytest.mark.gpu
def test_pytorchs_own_kernels_are_reached_from_c(path):
    enable()
    slots = [slot for slot in tuner.torch.native._slots.values() if slot.fallback]
    assert path == "python" or (len(slots) == 9 and all(slot.pytorch_kernels[1] for slot in slots))


@on_both
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("gradient", ["dense", "sliced", "expanded"])
def test_a_convolutions_bias_gradient_is_ours_and_has_no_row_of_its_own(device, channels_last, gradient):
    layer = nn.Conv2d(4, 6, 3, device=device)
    x = laid_out(torch.randn(3, 4, 9, 9, device=device), channels_last).requires_grad_()
    wide = laid_out(torch.randn(3, 12, 7, 7, device=device), channels_last)
    dy = {
        "dense": wide[:, 6:].clone(),
        "sliced": wide[:, 6:],
        "expanded": wide[0, 0, 0, 0].expand(3, 6, 7, 7),
    }[gradient]
    leaves = [x, *layer.parameters()]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        expected = torch.autograd.grad(layer(x), leaves, dy)
        for _ in range(2):  # the second call is warm
            with (
                served_by(True),
                torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile,
            ):
                found = torch.autograd.grad(layer(x), leaves, dy)
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
            assert "aten::sum" not in {event.name for event in profile.events()}
    assert not any(row.problem and "-bias-n" in row.problem.key for row in tuner.torch.usage())
