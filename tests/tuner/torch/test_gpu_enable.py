"""`enable` on a GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tuner
from tuner.torch import disable, enable

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("path")]
LAST, FIRST = torch.channels_last, torch.contiguous_format
LAYERS = {
    "3x3": (partial(F.conv2d, padding=1), (4, 32, 14, 14), (64, 32, 3, 3), LAST),
    "1x1": (F.conv2d, (4, 64, 14, 14), (64, 64, 1, 1), FIRST),
    "depthwise": (partial(F.conv2d, padding=1, groups=64), (4, 64, 14, 14), (64, 1, 3, 3), LAST),
    "transposed": (partial(F.conv_transpose1d, stride=4, padding=2), (2, 32, 51), (32, 64, 8), FIRST),
}


def operands(name):
    _, x_shape, w_shape, layout = LAYERS[name]
    x, w = (
        torch.randint(-1, 2, shape).cuda().half().to(memory_format=layout) for shape in (x_shape, w_shape)
    )
    return [each.requires_grad_() for each in (x, w, torch.randint(-1, 2, (64,)).cuda().half())]


def step(name, tensors):
    """Whole numbers, so that every kernel gives the same."""
    y = LAYERS[name][0](*tensors)
    return y.detach(), *torch.autograd.grad(y, tensors, y.detach().sign())


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0, check_stride=False)
    assert found[0].stride() == expected[0].stride() and found[1].stride() == expected[1].stride()


@pytest.mark.parametrize("name", LAYERS)
def test_steps_agree_before_and_after_the_switch_and_in_threads(name, served, tmp_path):
    tuner.configure(cache_dir=tmp_path)
    expected = step(name, tensors := operands(name))
    enable()
    assert_same(step(name, tensors), expected)
    assert tuner.wait(120)
    before = served()["ours"]

    def on_a_stream(_):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            found = [step(name, [each.detach().requires_grad_() for each in tensors]) for _ in range(5)]
        stream.synchronize()
        return found[-1]

    torch.cuda.synchronize()
    with ThreadPoolExecutor(3) as pool:
        for found in pool.map(on_a_stream, range(3)):
            assert_same(found, expected)
    assert served()["ours"] - before == 45


@torch.no_grad()
def test_a_capture_records_our_kernel_while_it_is_being_compiled(served, tmp_path):
    tuner.configure(cache_dir=tmp_path)
    x, w = (torch.randint(-1, 2, shape).cuda().bfloat16() for shape in [(2, 24, 9, 9), (24, 1, 5, 5)])
    enable()
    F.conv2d(x, w, groups=24)
    before, graph = served()["ours"], torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = F.conv2d(x, w, groups=24)
    assert served()["ours"] == before + 1
    disable()
    x.neg_(), graph.replay()
    assert torch.equal(y, F.conv2d(x, w, groups=24))


@torch.no_grad()
def test_out_of_memory_keeps_its_type():
    x, w = torch.zeros(1, 16, 4096, 4096).cuda().half(), torch.zeros(2**14, 16, 1, 1).cuda().half()
    enable(force=True)
    with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"):
        F.conv2d(x, w)


@torch.no_grad()
def test_a_warm_call_that_runs_out_of_memory_raises_and_recovers():
    x, w = torch.ones(1, 16, 512, 512).cuda().half(), torch.ones(1024, 16, 1, 1).cuda().half()
    enable(force=True)
    F.conv2d(x, w)
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        with pytest.raises(torch.OutOfMemoryError):
            F.conv2d(x, w)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert (F.conv2d(x, w) == 16).all()
