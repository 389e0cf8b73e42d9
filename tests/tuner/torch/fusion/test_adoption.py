"""`enable(fuse=True)`."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from torch import nn

import tuner
from tests.tuner.torch.fusion.models import SHAPE, Block, assert_close, fused, infer, is_fused, network


@pytest.fixture(autouse=True)
def disabled_afterwards():
    yield
    tuner.torch.disable()


def test_every_model_is_fused_until_disable(epilogues):
    model, converted, x = network(), fused(Block().eval()), torch.randn(SHAPE)
    attributes, expected = [set(vars(module)) for module in model.modules()], infer(model, x)
    tuner.torch.enable(force=True, fuse=True)
    for each in (model, copy.deepcopy(model)):
        assert_close(infer(each, x), expected)
        assert len(epilogues()) == 6
    tuner.torch.disable()
    infer(model, x)
    assert not epilogues() and attributes == [set(vars(module)) for module in model.modules()]
    infer(converted, x)
    assert len(epilogues()) == 3 and nn.Module._compiled_call_impl is None


def test_a_saved_model_does_not_name_convtune():
    tuner.torch.enable(force=True, fuse=True)
    for model in (Block().eval(), torch.fx.symbolic_trace(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()))):
        infer(model, torch.randn(SHAPE))
        torch.save(model, file := io.BytesIO())
        assert b"tuner.torch.fusion.entry" not in file.getvalue()


def test_what_is_made_for_one_call_is_not_recorded(recordings):
    model, x = nn.Sequential(Block(), nn.Tanh(), nn.Tanh()).eval(), torch.randn(SHAPE)
    tuner.torch.enable(force=True, fuse=True)
    for _ in range(4):
        infer(model[:2], x)
        infer(model._replicate_for_data_parallel(), x)
    assert len(recordings) == 2  # the first slice, and then the block


def test_compiling_sees_the_models_own_code(epilogues):
    model, x = Block().eval(), torch.randn(SHAPE)
    model.bn1.register_forward_hook(lambda *_: None)
    expected = infer(model, x)
    tuner.torch.enable(force=True, fuse=True)
    torch.compiler.reset()
    assert_close(infer(torch.compile(model, backend="eager", fullgraph=True), x), expected)
    assert_close(infer(torch.compile(lambda x: model(x), backend="eager", fullgraph=True), x), expected)
    assert not epilogues()


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_other_tools_take_a_model_that_has_been_called():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4), nn.ReLU()).eval(), torch.randn(SHAPE)
    tuner.torch.enable(force=True, fuse=True)
    expected = infer(model, x)
    for made in (
        torch.jit.script(model),
        torch.fx.symbolic_trace(model),
        torch.export.export(model, (x,)).module(),
    ):
        assert_close(infer(made, x), expected)


JOB = """
import os, sys, time, torch, tuner
from torch import distributed, nn

def train(rank):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Conv2d(4, 4, 1)
    layers += nn.GroupNorm(2, 4), nn.SiLU()
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimiser, losses = torch.optim.SGD(model.parameters(), 0.5), []
    for step in range(4):
        x = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(2 * step + rank))
        optimiser.zero_grad()
        losses.append(model(x).square().mean())
        losses[-1].backward()
        optimiser.step()
    return torch.stack(losses), model.state_dict()

rank = int(sys.argv[1])
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
distributed.init_process_group("gloo", init_method=f"file://{sys.argv[2]}", rank=rank, world_size=2)
expected = train(rank)
tuner.torch.enable(force=True, fuse=True)
torch.testing.assert_close(train(rank), expected, rtol=1e-3, atol=1e-4)
assert sum(row.calls for row in tuner.torch.usage() if row.problem and row.problem.activation) == 16
time.sleep(0.2)  # gloo can deadlock if its last work is still being dropped
distributed.destroy_process_group()
"""


def test_a_job_of_two_processes_gives_the_same_losses(tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", JOB, rank, tmp_path / "store"]) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("oddity", [{"modules": []}, {"__hash__": None}])
def test_a_module_that_cannot_list_its_members(oddity, epilogues):
    model, x = type("Odd", (nn.Sequential,), oddity)(nn.Conv2d(4, 4, 1), nn.ReLU()), torch.randn(SHAPE)
    expected = infer(model, x)
    tuner.torch.enable(force=True, fuse=True)
    assert_close(infer(model, x), expected)
    assert epilogues() == ["bias relu"]


def test_disable_reaches_the_copy_of_a_module_that_copies_itself():
    tuner.torch.enable(force=True, fuse=True)
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()))
    models = [traced, nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1))]
    for model in models:
        infer(model, torch.randn(SHAPE))
    copies = copy.deepcopy(models)
    tuner.torch.disable()
    assert not any(map(is_fused, models + copies))
