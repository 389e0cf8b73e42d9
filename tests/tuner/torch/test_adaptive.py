"""Measuring inside a job. CPU tensors stand in for an unknown GPU's, and planted solvers for its kernels."""

import contextlib
import itertools
import time
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tuner
from perfdb import Database
from solvers import APPLICABLE, HostCall, Plan, Solver, refuse
from solvers.device import CPU, named_device
from solvers.registry import all_solvers
from tuner import settings
from tuner.runtime import adaptive, budget, call, offload, rounds
from tuner.runtime.adaptive import scheduler
from tuner.select import records
from tuner.torch import override, scope, timing

A100 = named_device("a100")
PYTORCH_US = 100.0
clock = SimpleNamespace(us=0.0)  # the stand-in GPU's


class Planted(Solver):
    """A right kernel that takes `time_us` of the stand-in's clock, and is then spoilt."""

    parameters: ClassVar = {"variant": (1, 2, 3, 4)}

    def __init__(self, name, cost_us, times_us, spoil=None, operation="conv"):
        self.name, self.cost, self.times_us, self.spoil, self.operation = (
            name,
            cost_us,
            times_us,
            spoil,
            operation,
        )

    def is_applicable(self, problem, device):
        return APPLICABLE if problem.operation == self.operation else refuse("another operation")

    def cost_us(self, problem, device, config):
        return self.cost + config["variant"] / 100

    def plan(self, problem, device, config):
        right = all_solvers()["im2col-gemm" if self.operation == "conv" else "norm-numpy"]
        plan = right.plan(problem, CPU, right.default_config(problem, CPU))

        def finish(arrays):
            clock.us += self.times_us[config["variant"] % len(self.times_us) - 1]
            if self.spoil:
                self.spoil(arrays[problem.result])

        return Plan(
            (*plan.steps * (self.spoil is not writes_nothing), HostCall(finish)), plan.workspace_bytes
        )


def writes_nothing(result):
    pass


def spoils_one_value(result):
    result[0, 0, ..., 0, 0] += np.abs(result).max() / 10


@pytest.fixture
def plant(monkeypatch):
    def plant(*solvers):
        for solver in solvers:
            monkeypatch.setitem(all_solvers(), solver.name, solver)
        tuner.configure(only_solver=",".join(f"={solver.name}" for solver in solvers))

    return plant


@pytest.fixture
def job(path, monkeypatch):
    """Runs a step for so many seconds of the scheduler's time, 40 times a second."""

    def sample_us(sides, runs):
        def sample(run):
            clock.us = 0
            run()
            return (clock.us or PYTORCH_US) * next(job.noise)

        job.bursts += 1
        return [[sample(run) for _ in range(3)] for run in sides]

    def job(step, seconds=20):
        for _ in range(2 * seconds):
            for _ in range(20):
                step()
            scheduler.tick(next(ticks) / 2)

    ticks, job.noise, job.bursts = itertools.count(), itertools.repeat(1), 0
    monkeypatch.setattr(call, "CPU", A100)
    monkeypatch.setattr(call.Call, "compiled_kernels", lambda *_: set())
    monkeypatch.setattr(timing, "has_room", lambda _: True)
    monkeypatch.setattr(timing, "idle_gpu", lambda _: contextlib.nullcontext())
    monkeypatch.setattr(timing, "sample_us", sample_us)
    monkeypatch.setattr(adaptive.Scheduler, "start", lambda _: None)
    monkeypatch.setattr(offload, "can_start_children", lambda: False)  # a child would lack planted solvers
    monkeypatch.setattr(budget, "SHARE", 1.0)  # the stand-in's kernels are slow on the real clock
    scheduler.stop(), scheduler.__init__()
    tuner.torch.enable()
    override._register_for(scope.FORCED)
    yield job
    scheduler.__init__()


X, W = torch.randn(2, 3, 6, 6), torch.randn(4, 3, 3, 3)
Y = F.conv2d(X, W)


def convolve():
    torch.testing.assert_close(F.conv2d(X, W), Y, rtol=1e-4, atol=1e-4)


def serving(step, served):
    before = served()
    step()
    return set(served() - before) - {"ours"}


def stored():
    (problem,) = tuner.torch.problems(nn.Conv2d(3, 4, 3, bias=False).eval(), X)
    return records.user_records(settings.current()).lookup(A100.name, problem.key, trials=True)


@pytest.mark.parametrize("spoil", [spoils_one_value, writes_nothing, lambda result: result.fill(np.nan)])
def test_a_wrong_kernel_never_reaches_the_caller(spoil, job, plant, served, caplog):
    plant(Planted("right", 6, [50]), Planted("wrong", 5, [1], spoil))
    job(convolve, 6)
    assert serving(convolve, served) == {"right"} and not served()["wrong"]
    assert sum("disagreed" in message for message in caplog.messages) == 1
    assert [(trial.solver, trial.outcome) for trial in stored().trials] == [("wrong", "wrong")]


def test_operands_that_could_hide_a_mistake_check_nothing(job, plant, served):
    plant(Planted("wrong", 5, [1], lambda result: result.fill(0)))
    job(lambda: F.conv2d(0 * X, W), 6)
    assert not served()["ours"]


@pytest.mark.parametrize(
    ("times_us", "winner"), [((300, 50), "second"), ((300, 101), "second"), ((300, 103), "pytorch")]
)
def test_a_slow_kernel_loses(times_us, winner, job, plant, served):
    plant(Planted("first", 5, times_us[:1]), Planted("second", 6, times_us[1:]))
    job(convolve, 6)
    assert serving(convolve, served) == {winner}
    row = next(
        row for row in tuner.torch.usage() if row.solver == winner and row.problem.c == 3 and row.convtune_us
    )
    assert (row.pytorch_us, row.convtune_us) == (PYTORCH_US, times_us[1])


def test_a_graph_capture_keeps_what_was_measured(job, plant, served, monkeypatch):
    plant(Planted("slow", 5, [300]))
    monkeypatch.setattr(records, "ships_records_for", lambda device: True)
    job(convolve, 6)
    monkeypatch.setattr(call.Call, "is_capturing", lambda _: True)
    rounds.Candidate.expire(*scheduler.candidates.values())
    assert served()["slow"] and serving(convolve, served) == {"pytorch"}


def test_a_long_job_tries_more_configs(job, plant):
    plant(Planted("only", 5, [90, 80, 20, 70]))
    job(convolve, 6)
    assert stored().job_records[0].time_us == 90
    job(convolve, 40)
    assert stored().job_records[0].time_us == 20


def test_the_next_process_starts_with_the_result_and_measures_nothing(job, plant, served):
    plant(Planted("only", 5, [50]))
    job(convolve, 6)
    records._measured_here.clear(), scheduler.__init__(), settings.renew()
    job.bursts = 0
    assert serving(convolve, served) == {"only"}
    job(convolve, 20)
    assert not job.bursts


def test_a_noisy_measurement_is_not_stored_and_is_taken_again(job, plant, served):
    plant(Planted("only", 5, [50]))
    job.noise = itertools.cycle([1, 1, 1, 3, 9, 5])
    job(convolve, 6)
    assert serving(convolve, served) == {"pytorch"} and not stored().job_records
    job.noise = itertools.repeat(1)
    job(convolve, 15)
    assert serving(convolve, served) == {"only"} and stored().job_records


def test_a_database_that_cannot_be_written_costs_one_warning(job, plant, served, tmp_path, caplog):
    (tmp_path / "file").touch()
    tuner.configure(db=tmp_path / "file" / "user.db")
    plant(Planted("only", 5, [50]))
    job(convolve, 6)
    assert serving(convolve, served) == {"only"} and len(caplog.records) == 1


def test_the_budget_holds_and_costly_problems_go_first(job, plant, monkeypatch):
    plant(Planted("only", 5, [50]))
    monkeypatch.setattr(budget, "SHARE", 0.025)
    monkeypatch.setattr(rounds, "HOST_S_PER_SIDE", 0.05)
    monkeypatch.setattr(time, "thread_time", lambda: 0)
    monkeypatch.setattr(time, "perf_counter", lambda: now.s)
    now, measured, measure = SimpleNamespace(s=0), [], timing.Burst.measure

    def measure_at_a_price(burst, *arguments):
        assert scheduler.budget.spent_s + 0.1 <= 0.03 * scheduler.budget.clock_s
        measured.append(burst._call.problem.n)
        now.s += 0.1
        return measure(burst, *arguments)

    monkeypatch.setattr(timing.Burst, "measure", measure_at_a_price)
    job(lambda: [F.conv2d(torch.ones(n, 3, 3, 3), W) for n in (1, 2, 2, 2, 3, 3, 4)], 10)
    assert measured == [2, 3]


@pytest.mark.parametrize(("pytorch_us", "charged_s"), [(10, 0), (90, 1)])
def test_setting_pytorchs_kernel_up_is_charged_only_if_it_loses(
    pytorch_us, charged_s, job, plant, monkeypatch
):
    def slow_first_call(*_):
        now.s += 1
        return rounds.Measurement([50], pytorch_us, is_steady=True, first_call_s=1)

    plant(Planted("only", 5, [50]))
    now = SimpleNamespace(s=0)
    monkeypatch.setattr(records, "ships_records_for", lambda device: True)
    monkeypatch.setattr(call.Call, "compiled_kernels", lambda *_: None)
    monkeypatch.setattr(time, "perf_counter", lambda: now.s)
    monkeypatch.setattr(timing.Burst, "measure", slow_first_call)
    job(convolve, 6)
    assert (now.s, scheduler.budget.spent_s) == (1, charged_s)


def test_a_kind_of_problem_that_gains_goes_before_a_costlier_one_that_does_not(job, plant, monkeypatch):
    plant(Planted("conv", 9, [500]), Planted("norm", 5, [20], operation="norm"))
    monkeypatch.setattr(adaptive, "MAX_SECONDS_PER_TICK", 0)
    measured, measure = [], timing.Burst.measure

    def noted(burst, *arguments):
        measured.append(burst._call.problem.operation)
        return measure(burst, *arguments)

    monkeypatch.setattr(timing.Burst, "measure", noted)
    job(lambda: [F.group_norm(F.conv2d(X.repeat(n, 1, 1, 1), W), 2) for n in (1, 3, 9)], 7)
    assert measured[:6] == ["conv", "norm", "norm", "norm", "conv", "conv"]


def test_cudnn_is_set_up_first_for_a_problem_whose_shipped_neighbour_was_close(job, plant, monkeypatch):
    plant(Planted("only", 5, [50]))
    monkeypatch.setattr(records, "ships_records_for", lambda device: True)
    monkeypatch.setattr(call.Call, "compiled_kernels", lambda *_: None)
    monkeypatch.setattr(adaptive, "MAX_SECONDS_PER_TICK", 0)
    monkeypatch.setattr(rounds, "time_over_pytorchs", lambda best, _: {1: 0.98, 2: 0.5}[best.problem.n])
    measured = []
    monkeypatch.setattr(timing.Burst, "measure", lambda burst, *_: measured.append(burst._call.problem.n))
    job(lambda: [F.conv2d(X[:n], W) for n in (1, 2, 2, 2)], 6)
    assert measured[0] == 1 and 2 in measured


@pytest.mark.parametrize(("ratio", "is_measured"), [(1.3, True), (1.05, False), (None, False)])
def test_only_a_foreseen_loss_needs_no_reserve_for_cudnns_setup(ratio, is_measured, job, plant, monkeypatch):
    plant(Planted("only", 5, [130]))
    monkeypatch.setattr(records, "ships_records_for", lambda device: True)
    monkeypatch.setattr(call.Call, "compiled_kernels", lambda *_: None)
    monkeypatch.setattr(rounds, "time_over_pytorchs", lambda *_: ratio)
    scheduler.budget.reserve_s = 1000
    job(convolve, 6)
    assert bool(job.bursts) == is_measured


def test_a_step_may_last_many_ticks(job, plant, served):
    plant(Planted("only", 5, [50]))
    for tick in range(40):
        for _ in range(8 * (tick % 4 == 0)):
            convolve()
        F.conv2d(X.double(), W.double()), scheduler.tick(tick / 2)
    assert serving(convolve, served) == {"only"}


def test_a_few_bursts_of_calls_are_not_measured(job, plant):
    plant(Planted("only", 5, [50]))
    for minute in range(adaptive.MIN_TICKS - 1):
        for second in range(4):
            for _ in range(20 * (second == 0)):
                convolve()
            F.conv2d(X.double(), W.double()), scheduler.tick(60 * minute + second)
    assert scheduler.budget.clock_s > 10 and not job.bursts


def test_idle_time_earns_no_budget(job):
    for now_s in (0, 3600):
        convolve(), scheduler.tick(now_s), scheduler.tick(now_s + 1000)
    assert scheduler.budget.clock_s == budget.MAX_PAUSE_S


@pytest.mark.parametrize("why", ["determinism", "capture", "memory", "fast", "once"])
def test_when_nothing_is_measured(why, job, plant, monkeypatch):
    plant(Planted("only", 5, [50]))
    widths = itertools.count(3)
    monkeypatch.setattr(call.Call, "is_capturing", lambda _: why == "capture")
    monkeypatch.setattr(timing, "has_room", lambda _: why != "memory")
    tuner.configure(find_mode="fast" if why == "fast" else None)
    with torch.backends.cudnn.flags(enabled=True, deterministic=why == "determinism"):
        job(lambda: F.conv2d(torch.ones(1, 3, 3, next(widths) if why == "once" else 3), W), 6)
    assert not job.bursts


def test_an_allocator_without_statistics_fails_no_call(job, plant, served, monkeypatch):
    def has_room(_):
        asked.append(True)
        raise RuntimeError("a pluggable allocator keeps no statistics")

    plant(Planted("only", 5, [50]))
    asked = []
    monkeypatch.setattr(timing, "has_room", has_room)
    job(convolve, 6)
    assert asked and not job.bursts and not served()["ours"]


def test_training_sees_nothing_of_it(job, plant, served):
    def train(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4, momentum=0.01), nn.GroupNorm(2, 4))
        x = X.clone().requires_grad_()
        run(lambda: model(x * torch.rand(())).backward(Y))
        return [*model.buffers(), x.grad, model[0].weight.grad, model[2].weight.grad, torch.rand(())]

    plant(Planted("conv", 5, [50]), Planted("norm", 5, [50], operation="norm"))
    found = train(lambda step: job(step, 6))
    assert served()["conv"] and served()["norm"] and job.bursts == 7
    with scope.paused():
        torch.testing.assert_close(
            found, train(lambda step: [step() for _ in range(240)]), rtol=1e-3, atol=1e-2
        )


def test_a_fused_layer_is_measured_against_its_parts(job, plant, served):
    plant(Planted("only", 5, [50]))
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()).eval()
    layer = tuner.torch.fused.Convolution(
        ("x", "w", "mean", "variance"),
        tuner.torch.fused.Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1),
        "relu",
    )
    with torch.no_grad():
        job(lambda: layer(X, W, model[1].running_mean, model[1].running_var), 6)
        assert layer.by_convtune((X, W, model[1].running_mean, model[1].running_var)) is not None


@pytest.mark.gpu
def test_on_a_gpu_that_is_passed_off_as_unknown(path, monkeypatch, served, user_db, caplog):
    monkeypatch.setattr(records, "ships_records_for", lambda device: False)
    monkeypatch.setattr(records, "SHIPPED", records.UserRecords(user_db.with_name("none.db")))
    monkeypatch.setattr(budget, "SHARE", 0.5)
    scheduler.stop(), scheduler.__init__()
    model = (
        nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.GroupNorm(8, 64)).cuda().half()
    )
    x, deadline_s = torch.randn(8, 32, 40, 40).cuda().half().requires_grad_(), time.monotonic() + 60
    dy = torch.randn_like(model(x))
    tuner.torch.enable()
    while (
        sum(each.rounds > 0 for each in scheduler.candidates.values()) < 7 and time.monotonic() < deadline_s
    ):
        model(x).backward(dy)
    model(x).backward(dy)
    scheduler.stop(), scheduler.__init__()
    assert served()["ours"] and not caplog.records
    assert len(records._measured_here) >= 7 and list(Database(user_db).entries())
