"""`enable` on a GPU."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import tuner
from tuner.runtime.layout import dense_strides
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


def test_layers_with_axes_of_one_have_pytorchs_strides():
    """With one channel or one pixel a tensor is dense in both layouts, and only its strides say which."""
    wrong = []
    sizes = itertools.product((False, True), (1, 4), (1, 4), (1, 3), (1, 2))
    for (transposed, c, k, side, taps), layouts in itertools.product(
        sizes, itertools.product((0, 1), repeat=3)
    ):
        out = side + taps - 1 if transposed else side - taps + 1
        shapes = (2, c, side, side), (*((c, k) if transposed else (k, c)), taps, taps), (2, k, out, out)
        if out < 1:
            continue
        x, w, dy = (
            torch.empty_strided(shape, dense_strides(shape, last), device="cuda").fill_(1)
            for shape, last in zip(shapes, layouts, strict=True)
        )
        geometry, strides = ([1, 1], [0, 0], [1, 1], transposed, [0, 0], 1), []
        for switch in (disable, partial(enable, force=True)):
            switch()
            with tuner.options(only_solver="direct"):
                gradients = torch.ops.aten.convolution_backward(
                    dy, x, w, None, *geometry, [True, True, False]
                )
                strides.append(
                    [each.stride() for each in (torch.convolution(x, w, None, *geometry), *gradients[:2])]
                )
        if strides[0] != strides[1]:
            wrong.append((transposed, shapes, layouts, strides))
    assert not wrong, "\n".join(map(str, wrong))


@torch.no_grad()
def test_cudnns_own_operator_is_served_and_counted_once(served):
    x, w, _ = operands("3x3")
    convolve = partial(torch.cudnn_convolution, x, w, [1, 1], [1, 1], [1, 1], 1, False, False, True)
    expected = convolve()
    enable(force=True)
    for _ in range(2):
        torch.testing.assert_close(convolve(), expected, rtol=0, atol=0, check_stride=True)
        F.conv2d(x.double(), w.double())
    assert (served()["ours"], served()["pytorch"]) == (2, 2)


@torch.no_grad()
def test_deterministic_algorithms_fill_no_result(path):
    x, w, _ = operands("3x3")
    enable()
    torch.use_deterministic_algorithms(True)
    try:
        F.conv2d(x, w)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            F.conv2d(x, w)
    finally:
        torch.use_deterministic_algorithms(False)
    assert path == "python" or "aten::fill_" not in {event.name for event in profile.events()}
