import dataclasses
from random import Random

import pytest

from solvers import registry
from solvers.buffers import DIRECTIONS
from solvers.cuda.driver import probe_device
from solvers.device import CPU
from solvers.problem import Problem
from solvers.reference import compare, convolve
from solvers.reference.norm import NormReference
from tests.tuner.planted import BEHAVIOURS, SMALL, Planted, config
from tuner.tuning.measure import measure, time_torch
from tuner.tuning.measure.rig import Layout

DEVICES = [None, pytest.param(0, marks=pytest.mark.gpu)]


def outcomes(problem, behaviours, ordinal=None, **options):
    solver = Planted(*BEHAVIOURS)
    return list(measure([(problem, solver, config(each)) for each in behaviours], ordinal, **options))


@pytest.mark.parametrize("ordinal", DEVICES)
def test_a_stray_write_is_wrong_and_does_not_spoil_the_next_candidate(ordinal):
    behaviours = ["past-result", "past-workspace", "into-input", "right", "idle"]
    *strays, right, idle = outcomes(SMALL, behaviours, ordinal)
    assert [(each.outcome, "outside" in each.detail) for each in strays] == [("wrong", True)] * 3
    assert (right.outcome, right.workspace_bytes) == ("ok", 100)
    assert 0 < right.error < 2e-6 and right.time_us > 0
    assert (idle.outcome, idle.time_us) == ("wrong", None), "the last candidate's result must not count"


@pytest.mark.parametrize(
    ("behaviour", "outcome", "words"),
    [
        ("one-unwritten", "wrong", "1 elements of y out of tolerance"),
        ("reads-workspace", "wrong", "error inf"),
        ("wrong-later", "wrong", "1 elements of y out of tolerance"),
        ("no-memory", "out-of-memory", "MemoryError"),
        ("no-plan", "compile-error", "no plan"),
        ("fault", "fault", "Segmentation fault"),
    ],
)
def test_each_failure_has_its_outcome_and_its_cause(behaviour, outcome, words):
    failed, right = outcomes(SMALL, [behaviour, "right"])
    assert (failed.outcome, failed.time_us, right.outcome) == (outcome, None, "ok")
    assert words in failed.detail


def test_only_a_deterministic_problem_rejects_results_that_differ_between_runs():
    (lenient,) = outcomes(SMALL, ["unsteady"])
    (strict,) = outcomes(dataclasses.replace(SMALL, deterministic=True), ["unsteady"], timed=False)
    assert (lenient.outcome, strict.outcome) == ("ok", "wrong")
    assert "run to run" in strict.detail


def test_what_a_worker_prints_as_it_starts_is_no_message(noisy_start):
    (trial,) = outcomes(SMALL, ["right"], timed=False)
    assert trial.outcome == "ok"


def test_the_time_is_that_of_one_call():
    (slow,) = outcomes(SMALL, ["slow"])
    (untimed,) = outcomes(SMALL, ["slow"], timed=False)
    assert slow.time_us >= 20_000
    assert (untimed.outcome, untimed.time_us) == ("ok", None)


def test_a_problem_too_large_for_memory_fails_alone():
    huge = Problem(n=2**13, c=2**13, k=1, input=(2**7, 2**7), filter=(1, 1))
    requests = [(problem, Planted("right"), config("right")) for problem in (huge, SMALL)]
    assert [trial.outcome for trial in measure(requests, None)] == ["out-of-memory", "ok"]


@pytest.mark.parametrize(("dtype", "alignment_bytes"), [("fp16", 2), ("fp32", 8), ("int8", 1), ("fp16", 16)])
def test_operands_are_no_better_aligned_than_the_problem_says(dtype, alignment_bytes):
    problem = dataclasses.replace(SMALL, dtype=dtype, alignment_bytes=alignment_bytes)
    remainders = {name: offset % 16 for name, offset in Layout(problem).offsets_bytes.items()}
    wanted = alignment_bytes % 16
    assert remainders == {"x": wanted, "w": wanted, "y": 4 if dtype == "int8" else wanted}


@pytest.mark.parametrize("ordinal", DEVICES)
def test_direct_passes_in_every_type_and_direction(ordinal):
    kinds = [{"dtype": "bf16", "direction": each, "channels_last": True} for each in DIRECTIONS]
    kinds += [
        {"dtype": each, "bias": True, "residual": True, "activation": "relu"} for each in ("fp16", "int8")
    ]
    kinds += [{"alignment_bytes": 4, "deterministic": True}]
    direct, device = registry.all_solvers()["direct"], CPU if ordinal is None else probe_device(ordinal)
    problems = [dataclasses.replace(SMALL, **kind) for kind in kinds]
    trials = measure([(each, direct, direct.default_config(each, device)) for each in problems], ordinal)
    assert [(trial.outcome, trial.detail) for trial in trials] == [("ok", "")] * len(kinds)


@pytest.mark.parametrize("ordinal", DEVICES)
def test_pytorch_is_timed_where_it_has_the_kernel(ordinal):
    pytest.importorskip("torch")
    fused = dataclasses.replace(SMALL, bias=True, residual=True, activation="relu6", channels_last=True)
    transposed = dataclasses.replace(SMALL, direction="bwd-data", bias=True)
    volume = Problem(direction="bwd-weights", n=1, c=2, k=4, input=(3, 4, 5), filter=(2, 2, 2))
    causal = dataclasses.replace(SMALL, pad=(0, 2, 0), output=(1, 6, 4))
    norms = [NormReference.random_problem(Random(seed), 2**10) for seed in range(25)]
    assert all(time_torch(problem, ordinal) > 0 for problem in (fused, transposed, volume, causal, *norms))
    assert time_torch(dataclasses.replace(SMALL, dtype="int8"), ordinal) is None


@pytest.mark.parametrize(
    "epilogue",
    [
        {"activation": "silu"},
        {"activation": "silu", "residual": True, "late_residual": True},
        {"residual": True, "late_scale": True},
    ],
)
def test_pytorch_is_timed_on_the_same_computation(epilogue):
    torch_peer = pytest.importorskip("tuner.tuning.measure.torch_peer")
    problem = dataclasses.replace(SMALL, pad=(0, 2, 0), stride=(1, 1, 2), output=(1, 6, 3), **epilogue)
    call = torch_peer._conv_call(problem, "cpu")
    operands = {name: tensor.numpy()[:, :, None] for name, tensor in call.args[1].items()}
    assert compare(problem, operands, call().numpy()[:, :, None], convolve(problem, operands))
