"""The decision, as a table of cases."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from solvers import Norm, Problem
from solvers.device import CPU, named_device
from solvers.registry import all_solvers
from tuner import settings
from tuner.select.choice import NoSolverError, NotTunedError, Solution
from tuner.select.decide import FOREVER, HOT_CALLS, MAX_FLOORS, Facts, decide

H100 = named_device("h100")
WGMMA, MMA = "igemm-fwd-wgmma", "igemm-fwd"
LAYER = Problem(dtype="fp16", channels_last=True, n=32, c=256, k=256, input=(14, 14), filter=(3, 3))


def solution(solver, time_us=None, pytorch_us=None, problem=LAYER):
    config = all_solvers()[solver].default_config(problem, H100)
    return Solution(solver, config, time_us, "user" if time_us else "predicted", problem, H100, pytorch_us)


BEST, SECOND, NAIVE = map(solution, (WGMMA, MMA, "direct"))
RECORD, BEATEN = solution(MMA, 50), solution(MMA, 50, pytorch_us=40)
JOB = replace(solution(MMA, 50, pytorch_us=60), source="job", measured_at=1)
NEAR, FAR = (solution(WGMMA, problem=replace(LAYER, n=n)) for n in (40, 128))
EVERYTHING = {kernel for each in (BEST, SECOND, NAIVE, NEAR, FAR) for kernel in each.plan.kernels}
FAILED = {BEST.identity: "it cannot be loaded"}
STORED = dict(records=(), predictions=(BEST, SECOND), has_lost_its_winner=False, is_locked=False)
STORED |= dict(are_records_own=True)


def decided(problem=LAYER, device=H100, ships=True, **given):
    """By default: a call under PyTorch, with no record, and with every kernel compiled."""
    stored = SimpleNamespace(**{name: given.pop(name, value) for name, value in STORED.items()})
    stored.ships_for_architecture, stored.has_record = ships, bool(stored.records)
    changes = {name: given.pop(name) for name in ("find_mode", "only_solver") if name in given}
    now = replace(settings.current(), **{"find_mode": "fast"} | changes)
    facts = dict(has_fallback=True, compiled=EVERYTHING, can_search=True) | given
    return decide(problem, device, Facts(now, stored, **facts))


# name: (facts, the solver or "pytorch", a part of the reason, the calls until it is decided again)
CASES = {
    "a record": (dict(records=[RECORD]), MMA, "user", FOREVER),
    "a prediction": ({}, WGMMA, "predicted", FOREVER),
    "a lost winner": (
        dict(records=[RECORD], has_lost_its_winner=True),
        WGMMA,
        "pred",
        FOREVER,
    ),
    "the same in db-only": (
        dict(records=[RECORD], has_lost_its_winner=True, find_mode="db-only"),
        *(MMA, "user", FOREVER),
    ),
    "cuDNN off": (dict(is_cudnn_enabled=False, is_forced=True), "pytorch", "switched off", FOREVER),
    "the CPU": (dict(device=CPU), "pytorch", "CPU kernels", FOREVER),
    "another architecture": (dict(ships=False), "pytorch", "no records are shipped", FOREVER),
    "the same, tuned": (dict(ships=False, records=[RECORD]), MMA, "user", FOREVER),
    "the same, forced": (dict(ships=False, is_forced=True), WGMMA, "predicted", FOREVER),
    "PyTorch is faster": (dict(records=[BEATEN]), "pytorch", "40.0 us against 50.0", FOREVER),
    "PyTorch is faster, forced": (dict(records=[BEATEN], is_forced=True), MMA, "user", FOREVER),
    "PyTorch is faster, no fallback": (dict(records=[BEATEN], has_fallback=False), MMA, "user", FOREVER),
    "far from the floor": (dict(predictions=[NAIVE]), "pytorch", "far from the floor", FOREVER),
    "the same, filtered": (dict(predictions=[NAIVE], only_solver="direct"), "direct", "predicted", FOREVER),
    "a capture after a warm-up on ours": (
        dict(predictions=[NAIVE], is_capturing=True, other_sizes=[NEAR]),
        *("direct", "predicted", FOREVER),
    ),
    "compiling": (dict(compiled=set()), "pytorch", "still compiling", FOREVER),
    "compiling, forced": (dict(compiled=set(), is_forced=True), WGMMA, "predicted", FOREVER),
    "compiling, captured": (dict(compiled=set(), is_capturing=True), WGMMA, "predicted", FOREVER),
    "compiling, no fallback": (dict(compiled=set(), has_fallback=False), WGMMA, "predicted", FOREVER),
    "compiling, deterministic": (
        dict(compiled=set(), is_deterministic=True),
        *(WGMMA, "predicted", FOREVER),
    ),
    "a near size": (dict(other_sizes=[NEAR], predictions=[SECOND]), WGMMA, "predicted", HOT_CALLS),
    "a near size, hot": (dict(other_sizes=[NEAR], predictions=[SECOND], is_hot=True), MMA, "pred", FOREVER),
    "a near size, and a record": (dict(other_sizes=[NEAR], records=[RECORD]), MMA, "user", FOREVER),
    "a far size": (dict(other_sizes=[FAR], predictions=[SECOND]), MMA, "predicted", FOREVER),
    "a far size that is compiled": (
        dict(other_sizes=[FAR], predictions=[SECOND], compiled=set(FAR.plan.kernels)),
        *(WGMMA, "predicted", HOT_CALLS),
    ),
    "a failure": (dict(failures=FAILED), MMA, "predicted", FOREVER),
    "nothing but failures": (dict(failures=FAILED, predictions=[BEST]), "pytorch", "be loaded", FOREVER),
    "no solver": (dict(predictions=[]), "pytorch", "nothing runs", FOREVER),
    "short of memory": (dict(find_mode="db-only", is_short_of_memory=True), "pytorch", "memory", FOREVER),
    "a norm in db-only": (dict(problem=Norm(n=2, c=4), find_mode="db-only"), "pytorch", "db-only", FOREVER),
    "another architecture, adaptive": (
        dict(ships=False, find_mode="adaptive"),
        "pytorch",
        "checked",
        FOREVER,
    ),
    "the same, measured": (dict(ships=False, find_mode="adaptive", records=[JOB]), MMA, "job", FOREVER),
    "the same, with a plainer problem's record": (
        dict(ships=False, find_mode="adaptive", records=[RECORD], are_records_own=False),
        *("pytorch", "checked", FOREVER),
    ),
    "a locked database": (dict(is_locked=True), WGMMA, "predicted", 0),
    "a search that a capture puts off": (dict(find_mode="search", is_capturing=True), WGMMA, "predicted", 0),
    "a search that is done": (dict(find_mode="search", searched=[RECORD]), MMA, "user", FOREVER),
    "a search that found nothing": (dict(find_mode="hybrid", searched=[]), WGMMA, "predicted", FOREVER),
    "a record spares the search": (dict(find_mode="search", records=[RECORD]), MMA, "user", FOREVER),
}


@pytest.mark.parametrize("case", CASES)
def test_what_runs_why_and_until_when(case):
    facts, solver, reason, max_calls = CASES[case]
    decision = decided(**facts)
    assert (decision.solution.solver if decision.solution else "pytorch") == solver
    assert reason in decision.reason and decision.max_calls == max_calls and not decision.needs_search


@pytest.mark.parametrize(
    "facts", [dict(find_mode="hybrid", records=[JOB]), dict(find_mode="normal", records=[RECORD])]
)
def test_some_modes_search_first(facts):
    assert decided(**facts).needs_search and not decided(**facts, can_search=False).needs_search


@pytest.mark.parametrize(
    ("facts", "may_measure"),
    [
        ({}, True),
        (dict(ships=False), True),
        (dict(predictions=[NAIVE]), True),
        (dict(records=[RECORD]), True),
        (dict(records=[JOB]), True),
        (dict(records=[BEATEN]), False),
        (dict(records=[solution(MMA, 50, pytorch_us=60)]), False),
        (dict(other_sizes=[NEAR]), False),
        (dict(compiled=set()), False),
        (dict(is_deterministic=True), False),
        (dict(ships=False, is_deterministic=True), False),
        (dict(is_forced=True), False),
        (dict(has_fallback=False), False),
        (dict(find_mode="fast"), False),
        (dict(find_mode="fast", ships=False), False),
        (dict(find_mode="db-only", records=[RECORD]), False),
    ],
)
def test_what_a_job_may_measure(facts, may_measure):
    assert decided(**{"find_mode": "adaptive"} | facts).may_measure == may_measure


def test_the_best_is_compiled_while_something_else_runs():
    assert decided(compiled=set()).awaited == BEST
    hot = decided(other_sizes=[FAR], predictions=[SECOND], compiled=set(FAR.plan.kernels), is_hot=True)
    assert (hot.solution.solver, hot.awaited) == (WGMMA, SECOND)


def test_a_miss_is_whatever_has_no_record():
    assert decided().is_miss and decided(ships=False).is_miss and decided(other_sizes=[NEAR]).is_miss
    assert not decided(records=[RECORD]).is_miss and not decided(records=[BEATEN]).is_miss


@pytest.mark.parametrize("has_fallback", [False, True])
def test_db_only_raises_for_a_convolution_whoever_calls(has_fallback):
    with pytest.raises(NotTunedError, match="tune --misses"):
        decided(find_mode="db-only", has_fallback=has_fallback)


def test_with_no_fallback_no_solver_is_an_error():
    with pytest.raises(NoSolverError, match="nothing runs"):
        decided(predictions=[], has_fallback=False)


@pytest.mark.parametrize(("length", "is_ours"), [(44100, True), (4, False)])
def test_a_long_filter_is_held_to_the_rate_of_plain_arithmetic(length, is_ours):
    layer = Problem(dtype="fp16", n=352800 // length, c=2, k=2, input=(length,), filter=(1025,), pad=(512,))
    fir = solution("fir", problem=layer)
    assert fir.cost_us > MAX_FLOORS * layer.floor_us(H100)
    decision = decided(layer, predictions=[fir], compiled=set(fir.plan.kernels))
    assert (decision.solution is fir) == is_ours
