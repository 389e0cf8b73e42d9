"""Tunes one fused layer, runs it on CuPy arrays, and replays it from a CUDA graph: `python cupy_layer.py`."""

import cupy as cp

import tuner

BATCH, CHANNELS, SIZE = 8, 64, 28
CALLS = 100


def channels_last(n, c, h, w, scale=1.0):
    """Shapes are always (N, C, H, W). convtune reads the layout from the strides."""
    return (scale * cp.random.standard_normal((n, h, w, c))).astype(cp.float16).transpose(0, 3, 1, 2)


x = channels_last(BATCH, CHANNELS, SIZE, SIZE)
w = channels_last(CHANNELS, CHANNELS, 3, 3, scale=0.05)
bias = cp.linspace(-1, 1, CHANNELS).astype(cp.float16)

# The winner goes into the database, so a second run of this program searches nothing.
key = f"fwd-fp16-NHWC-n{BATCH}-c{CHANNELS}-k{CHANNELS}-g1-i{SIZE}x{SIZE}-f3x3-p1x1-s1x1-d1x1-bias-relu"
(tuning,) = tuner.tune([key])
print(f"{tuning.status}: {tuning.solver} takes {tuning.time_us:.1f} us")

y = tuner.conv_forward(x, w, padding=1, bias=bias, activation="relu")

# Away from the border, an output pixel is the filter times the 3x3 patch around it.
patch = x[0, :, 4:7, 4:7].astype(cp.float32)
expected = cp.maximum((w * patch).sum(axis=(1, 2, 3)) + bias, 0)
cp.testing.assert_allclose(y[0, :, 5, 5], expected, rtol=2e-3, atol=2e-3)

# Calls go to CuPy's current stream, so a graph can capture them. A replay does not enter Python.
cp.cuda.Device().synchronize()
with cp.cuda.Stream(non_blocking=True) as stream:
    stream.begin_capture()
    for _ in range(CALLS):
        tuner.conv_forward(x, w, padding=1, bias=bias, activation="relu", out=y)
    graph = stream.end_capture()

    start, end = cp.cuda.Event(), cp.cuda.Event()
    graph.launch(stream)  # the first launch also uploads the graph
    start.record()
    graph.launch(stream)
    end.record()
    end.synchronize()
print(f"in a graph: {1000 * cp.cuda.get_elapsed_time(start, end) / CALLS:.1f} us for each call")
