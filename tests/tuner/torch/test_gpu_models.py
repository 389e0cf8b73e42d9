"""A converted model on a GPU."""

import copy

import pytest
import torch
from torch import nn

import tuner
from tuner.torch import convert, problems

pytestmark = pytest.mark.gpu


def models(**options):
    layers = nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.SiLU(), nn.ConvTranspose2d(32, 16, 2, 2)
    before = nn.Sequential(*layers).cuda().to(memory_format=torch.channels_last)
    return (
        before,
        convert(copy.deepcopy(before), force=True, **options),
        torch.randn(4, 16, 12, 12, device="cuda"),
    )


def assert_near(result, exact):
    assert (result.float() - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_training_step_under_autocast(compiled, looked_up):
    before, after, x = models()
    with torch.autocast("cuda"):
        foreseen = {problem.key for problem in problems(after, x)}
        y = (torch.compile(after, backend="aot_eager", fullgraph=True) if compiled else after)(x)
    exact = before(x)
    dy = torch.randn_like(exact)
    exact.backward(dy), y.backward(dy.half())
    assert_near(y, exact)
    for index in (0, 3):
        assert_near(after[index].weight.grad, before[index].weight.grad)
    # A compiled graph holds a functional form of batch norm's forward pass, which is the backend's to run.
    # Its backward pass follows whichever forward pass last read that address, and so may be either side's.
    undecided = {key for key in foreseen if compiled and key.startswith("norm")}
    assert looked_up() - undecided == foreseen - undecided


def test_options_reach_autograds_own_thread(looked_up, caplog):
    _, after, x = models()
    with tuner.options(only_solver="direct"):
        y = after(x)
    y.sum().backward()
    assert len(looked_up()) == 5 == sum(": direct [" in line for line in caplog.messages)


@torch.no_grad()
def test_fused_inference_in_a_graph():
    before, after, x = models(fuse=True)
    after.eval().half()(static := x.half())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = after(static)
    static.copy_(x.normal_())
    graph.replay()
    assert_near(y, before.eval()(x))
