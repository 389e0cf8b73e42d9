"""The rules of `gemm-rewrite`, and how its algorithms are named."""

import numpy as np
import pytest

from solvers import Problem
from solvers.cuda.driver import current_gpu, probe_device
from solvers.device import CPU
from solvers.gemm_rewrite.cublas import CublasGemm
from solvers.gemm_rewrite.solver import FIRST_CHOICE, GemmRewrite
from tests.emulator import H100, check
from tuner.contract import Rule, check_rules
from tuner.tuning.measure import measure

SOLVER = GemmRewrite()


def key(kind="fwd-fp16-NHWC", *, n=2, c=8, k=12, g=1, i="5x6", f="1x1", p="0x0", s="1x1", more=""):
    return f"{kind}-n{n}-c{c}-k{k}-g{g}-i{i}-f{f}-p{p}-s{s}-d1x1{more and '-'}{more}"


INT8, FP32, FP32_WEIGHTS = "fwd-int8-NHWC", "fwd-fp32-NHWC", "bwd-weights-fp32-NCHW"
RULES = [
    Rule("1x1 or 1x1x1 filter", key(), key(f="1x2")),
    Rule("stride of 1", key(), key(s="2x1")),
    Rule("no padding", key(), key(p="0x1")),
    Rule("no padding", key(), key(more="o5x7")),
    Rule("one group", key(), key(g=2)),
    *(
        Rule("never folded into a quantised GEMM", key(more=more), key(INT8, more=more), device)
        for more in ("bias", "residual", "relu")
        for device in (CPU, H100)
    ),
    *(
        Rule(f"no epilogue that computes our {name}", key(more="bias-residual-relu"), key(more=name))
        for name in ("relu6", "silu", "gelu")
    ),
    Rule(
        "bias needs channels last",
        key("fwd-fp16-NCHW", more="residual-relu"),
        key("fwd-fp16-NCHW", more="bias"),
    ),
    Rule(
        "bias needs channels last",
        key("bwd-data-bf16-NHWC", more="bias"),
        key("bwd-data-bf16-NCHW", more="bias"),
    ),
    Rule("not of vectors", key(k=2, more="bias"), key(k=1, more="bias")),
    Rule("int8 needs channels last", key(INT8), key("fwd-int8-NCHW")),
    Rule("multiples of 4", key(INT8, c=4), key(INT8, c=6)),
    Rule("multiples of 4", key(INT8, k=4), key(INT8, k=6)),
    Rule("multiples of 4", key(INT8, more="align4"), key(INT8, more="align2")),
    Rule("2^31 elements", key(n=1, k=8, i="16384x16383"), key(n=1, k=8, i="16384x16384")),
    Rule("65535 GEMMs", key("fwd-fp16-NCHW", n=65535), key("fwd-fp16-NCHW", n=65536)),
    Rule("at most 8192 terms", key(FP32, c=8192), key(FP32, c=8193)),
    Rule("at most 8192 terms", key(FP32, c=8193, more="tf32"), key(FP32, c=8193)),
    Rule("at most 8192 terms", key(FP32_WEIGHTS, i="1x8192"), key(FP32_WEIGHTS, i="1x8193")),
    *(
        Rule("at most 262144 terms", *(key(kind, n=n, i=i, more=more) for i in ("512x512", "512x513")))
        for kind, n, more in (
            (FP32_WEIGHTS, 2, "tf32"),
            ("bwd-weights-fp32-NHWC", 1, "tf32"),
            ("bwd-weights-fp16-NHWC", 1, ""),
        )
    ),
    # 8209 is prime, so its pixels cannot be cut into a few equal batches.
    Rule(
        "at most 8192 terms",
        key("bwd-weights-fp32-NHWC", n=1, i="1x8208"),
        key("bwd-weights-fp32-NHWC", n=1, i="1x8209"),
    ),
]
EVERY_FORM = [
    *(
        key(f"{direction}-{dtype}-{layout}", n=4, c=64, k=96, i="16x16")
        for direction in ("fwd", "bwd-data", "bwd-weights")
        for dtype, layout in (("fp16", "NHWC"), ("bf16", "NCHW"), ("fp32", "NCHW"))
    ),
    key(FP32, c=64, k=96, more="tf32"),
    key(c=64, k=96, more="bias-residual-relu"),
    key(c=64, k=96, more="bias-align2"),
    key("fwd-fp16-NCHW", c=64, k=96, i="7x7", more="residual-relu"),
    key("bwd-weights-fp16-NHWC", n=16, c=32, k=32, i="56x56", more="deterministic"),
    key(INT8, c=64, k=96),
    key(INT8, c=4, k=12, more="align4"),
]


@pytest.mark.parametrize("rule", RULES, ids=str)
def test_rule(rule):
    check_rules(SOLVER, [rule])


@pytest.mark.parametrize("text", EVERY_FORM)
def test_the_described_gemm_is_the_convolution(text):
    check(SOLVER, Problem.parse(text), H100, FIRST_CHOICE | {"workspace_mib": 1})


def test_an_algorithm_is_named_by_its_attributes_and_keeps_its_least_workspace(monkeypatch):
    plain, split = (21, 15, 9, 0, 0, 1, 0, 0), (21, 15, 9, 0, 0, 4, 0, 0)
    monkeypatch.setattr(
        CublasGemm, "offered_algorithms", lambda call: [split, plain] if call.workspace_bytes else [plain]
    )
    problem = Problem.parse(key())
    default, *offered = SOLVER.candidates(problem, H100)
    assert default == SOLVER.default_config(problem, H100)
    calls = [SOLVER.plan(problem, H100, config).steps[0] for config in offered]
    assert [(call.algorithm, call.workspace_bytes) for call in calls] == [(plain, 0), (split, 2**20)]


@pytest.mark.gpu
def test_offered_algorithms_are_right_and_an_unknown_one_falls_back():
    unknown = FIRST_CHOICE | {"algorithm": 1000, "split_k": 7, "workspace_mib": 0}
    requests = []
    with current_gpu(0):
        for problem in map(Problem.parse, EVERY_FORM):
            candidates = SOLVER.candidates(problem, probe_device(0))
            assert len(candidates) > 1, problem
            requests += [(problem, SOLVER, config) for config in (unknown, *candidates[:4], candidates[-1])]
    trials = zip(requests, measure(requests, 0, timed=False), strict=True)
    assert not [
        (str(request[0]), request[2], trial.detail) for request, trial in trials if trial.outcome != "ok"
    ]


@pytest.mark.gpu
def test_the_librarys_relu_lets_nan_through_as_ours_does():
    import cupy

    import tuner

    x = cupy.full((2, 8, 8, 64), np.nan, np.float16).transpose(0, 3, 1, 2)
    with tuner.options(only_solver="gemm-rewrite"):
        y = tuner.conv_forward(x, cupy.ones((64, 64, 1, 1), np.float16), activation="relu")
    assert np.isnan(y.get()).all()
