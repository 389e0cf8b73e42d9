"""Calls on a GPU: both array libraries, streams and graphs."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tuner
import tuner.tuning.api

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def whole_numbers(*shape):
    """Small enough for every sum to be exact in fp16."""
    return np.random.default_rng(shape).integers(-1, 2, shape).astype(np.float16)


X, W = whole_numbers(2, 16, 8, 8), whole_numbers(32, 16, 3, 3)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("library", ["cupy", "torch"])
def test_results_equal_the_cpus(library, channels_last):
    module = pytest.importorskip(library)

    def upload(array):
        stored = np.ascontiguousarray(np.moveaxis(array, 1, -1)) if channels_last else array
        on_gpu = module.asarray(stored) if library == "cupy" else module.tensor(stored, device="cuda")
        return module.moveaxis(on_gpu, -1, 1) if channels_last else on_gpu

    dy = whole_numbers(2, 32, 8, 8)
    for function, first, second, more in (
        (tuner.conv_forward, X, W, ()),
        (tuner.conv_backward_data, dy, W, (X.shape,)),
        (tuner.conv_backward_weights, X, dy, (W.shape,)),
    ):
        expected = function(first, second, *more, padding=1)
        assert function(upload(first), upload(second), *more, padding=1).tolist() == expected.tolist()
    out = upload(np.zeros((2, 32, 8, 16), np.float16))[..., ::2]
    tuner.conv_forward(upload(np.repeat(X, 2, -1))[..., ::2], upload(W), padding=1, out=out)
    assert out.tolist() == tuner.conv_forward(X, W, padding=1).tolist()


@pytest.mark.parametrize("solver", ["direct", "depthwise", "igemm-fwd"])
@pytest.mark.parametrize("activation", ["relu", "relu6", "silu", "gelu"])
def test_activations_treat_extremes_and_nan_as_pytorch_does(torch, solver, activation):
    values = [np.nan, np.inf, -1e4, -100, -20, -1, 0, 1e-3, 1, 5.5, 6.5, 20, 100, 1e4]
    x = torch.tensor(values, device="cuda").view(1, 1, 1, -1)
    with tuner.options(only_solver=solver):
        y = tuner.conv_forward(x, torch.ones(1, 1, 1, 1, device="cuda"), activation=activation)
    exact = getattr(torch.nn.functional, activation)(x.double())
    torch.testing.assert_close(y.double(), exact, rtol=2e-6, atol=1e-7, equal_nan=True)


def test_misaligned_operands(torch):
    def shifted(array):
        memory = torch.empty(array.size + 1, dtype=torch.half, device="cuda")
        return memory[1:].view(array.shape).copy_(torch.tensor(array))

    expected = tuner.conv_forward(X, W, padding=1)
    assert (
        tuner.conv_forward(shifted(X), shifted(W), padding=1, out=shifted(0 * expected)).tolist()
        == expected.tolist()
    )


def test_a_first_call_under_capture_does_not_search_and_replays_on_new_values(torch, monkeypatch):
    monkeypatch.setattr(
        tuner.tuning.api, "tune_for_call", lambda *_: pytest.fail("searched during a capture")
    )
    x, w = torch.zeros(X.shape, dtype=torch.half, device="cuda"), torch.tensor(W[:, :, :1, :1], device="cuda")
    graph = torch.cuda.CUDAGraph()
    with tuner.options(find_mode="search"), torch.cuda.graph(graph):
        y = tuner.conv_forward(x, w)
    x.copy_(torch.tensor(X))
    graph.replay()
    assert y.tolist() == tuner.conv_forward(X, W[:, :, :1, :1]).tolist()


def test_a_cupy_graph_keeps_its_workspace():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, w = cupy.asarray(X), cupy.asarray(W)
        tuner.conv_forward(x, w, padding=1)
        stream.begin_capture()
        y = tuner.conv_forward(x, w, padding=1)
        graph = stream.end_capture()
        bystanders = [cupy.zeros(2**power, np.uint8) for power in range(9, 17) for _ in range(4)]
        graph.launch(stream)
        assert y.tolist() == tuner.conv_forward(X, W, padding=1).tolist()
        assert not any(each.get().any() for each in bystanders)


def test_threads_on_their_own_streams(torch):
    def run(scale):
        with torch.cuda.stream(torch.cuda.Stream()):
            x, w = torch.tensor(X * scale, device="cuda"), torch.tensor(W, device="cuda")
            return torch.stack([tuner.conv_forward(x, w, padding=1) for _ in range(50)]).cpu().numpy()

    with ThreadPoolExecutor(4) as pool:
        for scale, results in enumerate(pool.map(run, range(4))):
            assert (results == scale * tuner.conv_forward(X, W, padding=1)).all()
