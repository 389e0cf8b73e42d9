"""Fused models on a GPU."""

import pytest
import torch
from torch import nn

from tests.tuner.torch.fusion.models import SHAPE, fused, infer, network

pytestmark = pytest.mark.gpu


def assert_near(result, exact):
    assert (result.float() - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision(layout, autocast, epilogues):
    plain, x = network().to("cuda", memory_format=layout), torch.randn(SHAPE, device="cuda")
    ours = fused(plain) if autocast else fused(plain).half()
    with torch.autocast("cuda", torch.float16, autocast):
        found = infer(ours, x if autocast else x.half())
    exact = infer(plain, x)
    assert_near(found, exact)
    assert found.stride() == exact.stride() and len(epilogues()) == 6


def update(model):
    model[0].conv1.weight.data.neg_()
    model[2].running_mean.add_(1)
    model[7].weight.mul_(2)


def test_an_update_inside_a_captured_graph_shows_in_the_next_replay(epilogues):
    plain, x = network().cuda(), torch.randn(SHAPE, device="cuda")
    ours, graph = fused(plain), torch.cuda.CUDAGraph()
    infer(ours, x), epilogues()
    with torch.no_grad(), torch.cuda.graph(graph):
        found = ours(x)
        update(ours)
    assert len(epilogues()) == 6
    for _ in range(3):
        graph.replay()
        assert_near(found, infer(plain, x))
        infer(update, plain)


def test_a_first_call_inside_a_capture_records_nothing():
    plain, x = network().cuda(), torch.randn(SHAPE, device="cuda")
    ours, graph = fused(plain), torch.cuda.CUDAGraph()
    ours(x)  # with gradients, so that the unfused kernels are loaded
    with torch.no_grad(), torch.cuda.graph(graph):
        found = ours(x)
    graph.replay()
    assert_near(found, infer(plain, x))


def test_peak_memory_is_no_higher_than_pytorchs():
    plain, x = network().cuda(), torch.randn(8, 4, 128, 128, device="cuda")
    peaks = []
    for model in (fused(plain), plain):
        infer(model, x)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        infer(model, x)
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[0] <= peaks[1]


@pytest.mark.parametrize("training", [False, True])
def test_a_large_decoder_block_keeps_pytorchs_types_and_layout(training):
    """It is large enough for its upsampling to be folded, and to run channels last inside."""
    layers = [nn.Conv3d(16, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU(), nn.Upsample(scale_factor=2)]
    layers += [
        nn.Conv3d(16, 16, 3, padding=1),
        nn.GroupNorm(4, 16),
        nn.SiLU(),
        nn.Conv3d(16, 16, 3, padding=1),
    ]
    plain = nn.Sequential(*layers, nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv3d(16, 2, 1)).cuda()
    ours, x, results = fused(plain), torch.randn(2, 16, 24, 24, 24, device="cuda"), []
    for model, is_cast in ((ours, True), (plain, False)):
        with torch.set_grad_enabled(training), torch.autocast("cuda", torch.bfloat16, is_cast):
            y = model(x)
        weights = model[0].weight, model[4].weight, model[5].weight
        results.append([y, *(torch.autograd.grad(y.float().square().mean(), weights) if training else ())])
    for found, exact in zip(*results, strict=True):
        assert_near(found, exact)
        assert found.stride() == exact.stride()
    assert results[0][0].dtype is torch.bfloat16
