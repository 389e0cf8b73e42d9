"""`problems`, `placements` and `benchmark` take any model's step, and leave no trace of it."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.tuner.torch.fusion.models import SHAPE, Block, assert_close, infer, written
from tuner.torch import benchmark, comparison, convert, placements, problems

ALL = ["bwd-data", "bwd-weights", "fwd"]


@pytest.fixture(params=[placements, benchmark])
def tool(request, monkeypatch):
    monkeypatch.setattr(comparison, "_ROUND_S", 0)
    monkeypatch.setattr(comparison, "_rows", lambda *_: ())
    return request.param


def directions(model, *inputs):
    return sorted({each.direction for each in problems(model, *inputs)})


def starts_from_its_first_batch(self, x):
    if not self.count:
        self.conv.bias.data += x.mean()
        self.conv.weight.data = self.conv.weight.data * x.std()
    self.count += 1
    return self.conv(x)


def streams(self, x):
    self.seen.append(x)
    self.total += x.sum()
    self.channel = self.channel + 1
    return self.conv(sum(self.seen)) + self.total * self.channel


def builds_a_layer(self, x):
    if not hasattr(self, "late"):
        self.late = nn.Conv2d(4, 4, 1)
    return self.late(x)


MODELS = {
    "first batch": lambda: written(starts_from_its_first_batch),
    "streams": lambda: written(streams),
    "builds a layer": lambda: written(builds_a_layer),
    "lazy": lambda: nn.Sequential(nn.LazyConv2d(3, 1), nn.LazyBatchNorm2d()),
}
if hasattr(torch.jit, "script"):
    MODELS["scripted"] = lambda: nn.Sequential(nn.Conv2d(4, 3, 1), torch.jit.script(nn.BatchNorm2d(3)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize("build", MODELS.values(), ids=MODELS)
def test_a_model_that_changes_itself_is_put_back(build, tool):
    x, results = torch.randn(SHAPE), []
    for is_asked in (True, False):
        torch.manual_seed(1)
        model = build()
        model.total, model.unset = torch.zeros(()), torch.tensor(torch.nan).expand(2)
        if is_asked:
            tool(model, 3 * x + 1)
        results.append((model(x), model.state_dict()))
    assert_close(*results)


def test_autocast_keeps_no_copy_of_the_changed_parameters(tool):
    model, x = written(starts_from_its_first_batch), torch.randn(SHAPE)
    with torch.autocast("cpu"):
        expected = model.conv(x)
    with torch.autocast("cpu"):
        tool(model, 3 * x + 1)
        assert_close(model.conv(x), expected)


def test_a_backward_pass_that_is_still_to_come_is_not_disturbed(tool):
    model, x = Block(), torch.randn(SHAPE)
    loss = model(x).square().sum()
    expected = torch.autograd.grad(loss, model.conv1.weight, retain_graph=True)
    tool(model, -x)
    assert_close(torch.autograd.grad(loss, model.conv1.weight), expected)


def test_a_reentrant_checkpoint_leaves_gradients_and_their_hooks_alone(tool):
    model = written(lambda self, x: checkpoint(self.conv, self.bn(x), use_reentrant=True)).train()
    x, updates = torch.randn(SHAPE), []
    model.conv.bias.grad = torch.ones(4)
    model.conv.weight.register_post_accumulate_grad_hook(updates.append)
    tool(model, x)
    assert directions(model, x) == ALL
    assert not updates and model.conv.weight.grad is None and model.conv.bias.grad.tolist() == [1] * 4
    model(x).sum().backward()
    assert len(updates) == 1


def test_inputs_may_be_changed_in_place(tool):
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(4, 4, 1)), torch.randn(SHAPE)
    for given in (torch.from_numpy(x.numpy()[0][None]), x.clone().requires_grad_() * 1):
        tool(model, given)
        assert given.min() < 0
    assert directions(model, given) == ALL


@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_input():
    model = written(lambda self, x, graph: self.conv(x))
    assert directions(model, torch.randn(SHAPE), torch.eye(3).to_sparse_csr()) == ["fwd"]


@dataclass
class Output:
    features: torch.Tensor


def test_gradients_are_taken_through_a_dataclass():
    model = written(lambda self, x: Output(self.conv(self.bn(x)))).train()
    assert directions(model, torch.randn(SHAPE)) == ALL


def test_a_frozen_model_with_a_gain_from_outside():
    gain = torch.ones(1, requires_grad=True)
    model = written(lambda self, x: self.conv(x) * gain).train().requires_grad_(False)
    assert directions(model, torch.randn(SHAPE)) == ["fwd"]


def test_asking_about_fusion_covers_the_parts_that_are_not_fused_yet():
    model = nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU(), Block()).eval()
    convert(model[2], fuse=True)
    for fuse, activation in ((True, "relu"), (False, None)):
        assert infer(problems, model, torch.randn(SHAPE), fuse=fuse)[0].activation == activation
