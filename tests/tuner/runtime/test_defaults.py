"""A solver that gains a parameter, or loses a value, keeps its records."""

from dataclasses import replace

import pytest

import tuner
from perfdb import Database, Entry, Record, Search, Trial
from solvers.device import CPU, named_device
from solvers.registry import all_solvers
from tuner import settings
from tuner.cli import main
from tuner.select.predict import neighbour_configs
from tuner.tuning.search.request import Effort, Request

PROBLEM = tuner.Problem(n=2, c=4, k=8, input=(6, 6), filter=(3, 3))
SOLVER = all_solvers()["im2col-gemm"]
OLD_CONFIG = SOLVER.default_config(PROBLEM, CPU)
NEW_CONFIG = {**OLD_CONFIG, "unroll": 2}


@pytest.fixture
def stored(monkeypatch):
    fields = dict(solver=SOLVER.name, solver_version=SOLVER.version, config=OLD_CONFIG, time_us=5.0)
    search = Search(solvers={SOLVER.name: SOLVER.version}, complete=True)
    entry = Entry(CPU.name, PROBLEM.key, (Record(**fields),), (search,), (Trial(outcome="ok", **fields),))
    Database(settings.current().db).store(entry)
    monkeypatch.setattr(type(SOLVER), "parameters", {**SOLVER.parameters, "unroll": (1, 2, 4)})
    monkeypatch.setattr(type(SOLVER), "defaults", {"unroll": 2})
    settings.renew()
    return entry


def test_calls_and_predictions_get_the_default(stored):
    with tuner.options(find_mode="db-only"):
        assert tuner.find(PROBLEM, "cpu")[0].config == NEW_CONFIG
    assert neighbour_configs(replace(PROBLEM, n=3), CPU) == [(SOLVER, NEW_CONFIG)]


def test_a_search_goes_on_from_the_old_trials(stored):
    job = Request(PROBLEM, CPU, Effort()).job(stored, tuner.select.records.SHIPPED)
    assert [row.config for row in (*job.stored_records, *job.trials.values())] == [NEW_CONFIG] * 2


def test_the_old_record_is_only_invalid_without_a_default(stored, monkeypatch, capsys):
    main(["db", "check", "--json"])
    assert "invalid" not in capsys.readouterr().out
    monkeypatch.setattr(type(SOLVER), "defaults", {})
    main(["db", "check", "--json"])
    assert "invalid" in capsys.readouterr().out


def test_a_record_that_names_a_deleted_path_yields_to_the_next():
    problem = tuner.Problem.parse("bwd-data-fp16-NHWC-n3-c64-k64-g1-i14x14-f1x1-p0x0-s2x2-d1x1")
    solver, h100 = all_solvers()["igemm-v4r1-bwd-data-wgmma"], named_device("h100")
    config = solver.default_config(problem, h100)
    zero_fill, runner_up = (
        Record(solver=solver.name, solver_version=solver.version, config=stored, time_us=time_us)
        for stored, time_us in (({**config, "interleave": 3}, 5.0), (config, 6.0))
    )
    Database(settings.current().db).store(Entry(h100.name, problem.key, (zero_fill, runner_up)))
    settings.renew()
    with tuner.options(find_mode="db-only"):
        assert [solution.time_us for solution in tuner.find(problem, h100)] == [6.0]
