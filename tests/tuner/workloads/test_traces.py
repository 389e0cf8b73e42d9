import gzip
import json

import pytest

import tuner

torch = pytest.importorskip("torch")
nn = torch.nn


@pytest.fixture
def trace(tmp_path):
    def run(step, record_shapes=True):
        with torch.profiler.profile(record_shapes=record_shapes) as profile:
            step()
        profile.export_chrome_trace(str(tmp_path / "trace.json"))
        return (tmp_path / "trace.json").read_bytes()

    return run


@pytest.mark.parametrize(
    "saved",
    [bytes, gzip.compress, lambda text: json.dumps(json.loads(text))],
    ids=["plain", "gz", "one-line"],
)
def test_a_training_step_gives_each_direction_that_ran(read, trace, saved):
    model = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ConvTranspose2d(8, 4, 3, 2, 0, 1, 2))
    model.to(memory_format=torch.channels_last)
    counts, workload = read(saved(trace(lambda: model(torch.ones(2, 3, 6, 5)).sum().backward())))
    first, second = "NHWC-n2-c3-k8-g1-i6x5-f3x3-p1x1-s1x1-d1x1", "NHWC-n2-c4-k8-g2-i14x12-f3x3-p0x0-s2x2-d1x1"
    assert counts == {
        f"fwd-fp32-{first}-bias": 1,
        f"bwd-weights-fp32-{first}": 1,
        f"bwd-data-fp32-{second}-bias": 1,
        f"fwd-fp32-{second}": 1,
        f"bwd-weights-fp32-{second}": 1,
    }
    assert not (workload.errors or workload.skipped or workload.notes)


def test_autocast_and_unbatched_1d_calls_are_counted_as_they_ran(read, trace):
    def step():
        with torch.autocast("cpu"):
            for _ in range(3):
                torch.conv1d(torch.ones(3, 9), torch.ones(2, 3, 3), stride=2, dilation=2)

    assert read(trace(step))[0] == {"fwd-bf16-NCHW-n1-c3-k2-g1-i1x9-f1x3-p0x0-s1x2-d1x2": 3}


def test_what_a_trace_does_not_give_is_named(read, trace):
    x, w = torch.ones(1, 2, 4, 4), torch.ones(2, 2, 1, 1)
    (error,) = read(trace(lambda: [torch.conv2d(x, w) for _ in range(2)], record_shapes=False))[1].errors
    assert "record_shapes=True" in error
    assert "'double'" in read(trace(lambda: torch.conv2d(x.double(), w.double())))[1].errors[0]
    assert "not valid JSON" in read(trace(lambda: torch.conv2d(x, w))[:-200])[1].errors[0]
    other = trace(lambda: torch.conv_tbc(x[0], torch.ones(1, 4, 4), torch.ones(4)))
    assert read(other)[1].skipped == {"aten::conv_tbc": 1}


def test_norms_are_read_in_both_directions(read, trace):
    model = nn.Sequential(
        nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.BatchNorm2d(4).eval()
    )
    model[1].bfloat16()
    model[0].requires_grad_(False)
    x = torch.ones(2, 4, 5, 6, dtype=torch.bfloat16).to(memory_format=torch.channels_last).requires_grad_()
    counts, workload = read(trace(lambda: model(x).sum().backward()))
    assert set(counts) == {
        "norm-fwd-bf16-NHWC-batch-n2-c4-i30-weight-bias-running",
        "norm-bwd-bf16-NHWC-batch-n2-c4-i30-weight",
        "norm-fwd-bf16-NHWC-group-n2-c4-g2-i30-weight-bias-parambf16-statbf16",
        "norm-bwd-bf16-NHWC-group-n2-c4-g2-i30-weight-gradients-parambf16-statbf16",
        "norm-fwd-bf16-NCHW-batch-n1-c8-i30",
        "norm-bwd-bf16-NCHW-batch-n1-c8-i30",
        "norm-fwd-bf16-NCHW-batch-n2-c4-i30-eval-weight-bias-running",
        "norm-bwd-bf16-NCHW-batch-n2-c4-i30-eval-weight-running-gradients",
    }
    assert (set(counts.values()), workload.errors, workload.skipped) == ({1}, [], {})


def event(name, **fields):
    return {"ph": "X", "name": name, "pid": 1, "tid": 1, "ts": 5, "dur": 2, **fields}


def test_cudnns_backward_norm_takes_x_first(read):
    arguments = {
        "Input Dims": [[2, 4, 5, 6]] * 2 + [[4]] * 5 + [[], [0]],
        "Input type": ["c10::Half"] * 2 + ["float"] * 5 + ["Scalar", "unsigned char"],
        "Concrete Inputs": [""] * 7 + ["1e-05", ""],
        "Input Strides": [[120, 1, 24, 4], [120, 30, 6, 1]] + [[1]] * 5 + [[], [1]],
    }
    events = [event("aten::cudnn_batch_norm_backward", cat="cpu_op", args=arguments)]
    events.append(event("cudnn::conv_kernel", cat="kernel", tid=7))
    counts, workload = read(json.dumps({"traceEvents": events}))
    assert (counts, workload.skipped) == ({"norm-bwd-fp16-NHWC-batch-n2-c4-i30-weight-gradients": 1}, {})


@pytest.mark.parametrize(
    "old",
    [{"traceEvents": [event("aten::convolution", cat="Operator", args={})]}, [event("aten::convolution")]],
    ids=["1.9", "1.7"],
)
def test_an_old_pytorchs_trace_is_known_for_what_it_is(read, old):
    (error,) = read(json.dumps(old))[1].errors
    assert "aten::convolution" in error and "2.1 or later" in error


@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_a_traces_norms_are_those_that_calls_look_up(read, trace, device, dtype):
    norms = nn.BatchNorm2d(6), nn.GroupNorm(2, 6, dtype=dtype), nn.InstanceNorm2d(6, affine=True, dtype=dtype)
    model = nn.Sequential(*norms).to(device)
    x = torch.randn(3, 6, 7, 4, device=device, dtype=dtype).to(memory_format=torch.channels_last)
    counts, _ = read(trace(lambda: model(x.requires_grad_()).sum().backward()))
    tuner.torch.enable(force=True)
    try:
        model(x).sum().backward()
    finally:
        tuner.torch.disable()
    assert len(counts) == 6
    assert counts.keys() <= {row.problem.key for row in tuner.torch.usage() if row.problem}
