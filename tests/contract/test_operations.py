"""An operation that is defined outside the packages goes the whole way, and convolutions keep their names."""

import copy
import dataclasses
import pickle

import numpy as np
import pytest

import tuner
from perfdb import Database
from solvers import Conv, Problem, registry
from solvers.device import CPU
from solvers.reference import random_operands
from tests.emulator import H100, needs_compiler
from tests.toy import MISTAKES, Tally, TallySolver
from tests.tuner.planted import SMALL, plant
from tuner.contract import check_solver
from tuner.contract.emulator import emulate

TALLY = Tally(rows=40, columns=7)
DEVICES = ["cpu", pytest.param(0, marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
def test_it_is_tuned_stored_found_and_predicted(device, monkeypatch, user_db):
    plant(monkeypatch, TallySolver(*MISTAKES))
    (tuning,) = tuner.tune(TALLY.key, device=device)
    assert (tuning.status, tuning.config["mistake"], tuning.torch_us) == ("tuned", 0, None)
    trials = Database(user_db).read(tuning.device, TALLY.key).trials
    wrong = {(trial.config["mistake"], trial.detail.split()[-4]) for trial in trials if trial.outcome != "ok"}
    assert wrong == {(1, "sums"), (2, "total")}
    found, predicted = (tuner.find(problem, device)[0] for problem in (TALLY, Tally(rows=48, columns=7)))
    assert (found.source, found.config, found.problem) == ("user", tuning.config, TALLY)
    assert (predicted.source, predicted.config) == ("predicted", tuning.config)
    assert len(tuner.study(TALLY, device).trials) == len(trials)


def test_the_commands_show_it(convtune, monkeypatch, tmp_path):
    plant(monkeypatch, TallySolver("none"))
    for command in ("tune", "find", "bench"):
        done = convtune(command, TALLY, "--device", "cpu")
        assert (done.status, TALLY.key in done.out) == (0, True), done.err
    assert convtune("db", "check").status == 0
    assert convtune("report", "--output", page := tmp_path / "report.html").status == 0
    assert TALLY.key in page.read_text()


@needs_compiler
def test_it_is_emulated():
    solver, operands = TallySolver("none"), random_operands(TALLY)
    assert check_solver(solver, emulate="h100", problems=3) == 6
    plan = solver.plan(TALLY, H100, solver.default_config(TALLY, H100))
    written = emulate(plan, TALLY, H100, operands | {"gain": 2.0})
    np.testing.assert_array_equal(written["y"], 2 * operands["x"])
    np.testing.assert_array_equal(written["total"], operands["total"] + written["sums"])


@needs_compiler
@pytest.mark.parametrize(("mistake", "words"), [("no sums", "unwritten .* sums"), ("no update", "of total")])
def test_the_emulator_checks_all_that_is_written(mistake, words):
    with pytest.raises(AssertionError, match=words):
        check_solver(TallySolver(mistake), emulate="h100", problems=TALLY)


def test_a_solver_is_only_offered_its_own_operation():
    assert not registry.applicable(TALLY, CPU) + registry.applicable(TALLY, H100)
    with pytest.raises(AssertionError, match="computes the operation tally"):
        check_solver(TallySolver("none"), problems=SMALL)


def test_problem_makes_a_convolution_and_reads_any_key():
    made = Problem(n=2, c=8, k=8, input=(6, 6), filter=(3, 3), pad=(1, 1))
    assert (type(made), made.operation, made.result) == (Conv, "conv", "y")
    assert dataclasses.replace(made, n=3).n == 3
    for problem in (made, TALLY):
        assert (
            Problem.parse(problem.key) == pickle.loads(pickle.dumps(problem)) == copy.copy(problem) == problem
        )


def test_a_pickle_that_names_problem_is_a_convolution():
    """As both releases wrote them."""
    stored = pickle.dumps(SMALL, 2).replace(b"solvers.ops.conv\nConv", b"solvers.problem\nProblem")
    assert b"Problem" in stored
    assert (type(loaded := pickle.loads(stored)), loaded) == (Conv, SMALL)
