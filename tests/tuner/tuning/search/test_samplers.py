"""Optuna's samplers through a real worker, and stored trials as a study."""

from dataclasses import replace

import optuna
import pytest

import tuner
from perfdb import Database, Entry, Trial
from tests.tuner.planted import SMALL, Planted, plant

pytestmark = pytest.mark.filterwarnings("ignore:Some regimes")  # a solver with a single trial
H100 = "NVIDIA H100 80GB HBM3"


def test_a_sampler_of_the_user_s_own_chooses_the_configs(monkeypatch):
    class Highest(optuna.samplers.RandomSampler):  # no worker can import this
        def sample_independent(self, study, trial, name, span):
            return span.high

    plant(monkeypatch, Planted("right", copies=40))
    (tuning,) = tuner.tune([SMALL], device="cpu", trials=4, sampler=Highest())
    study = tuner.study(SMALL, "cpu")
    assert [trial.params["planted.copy"] for trial in study.trials] == [0, 39, 38, 37]
    assert (tuning.status, tuning.trials) == ("tuned", 4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_tpe_tunes_a_layer_and_its_study_gives_importances(convtune, device):
    key = "fwd-fp16-NHWC-n4-c64-k64-g1-i14x14-f3x3-p1x1-s1x1-d1x1"
    (row,) = convtune("tune", key, "--device", device, "--sampler", "tpe", "--trials", 16, "--json").rows
    study = tuner.study(key, device)
    assert (row["status"], len(study.trials)) == ("tuned", row["trials"])
    assert sum(optuna.importance.get_param_importances(study).values()) == pytest.approx(1)


def test_a_sampler_that_holds_a_lock_reaches_the_worker(monkeypatch):
    plant(monkeypatch, Planted("right", copies=40))
    sampler = optuna.samplers.NSGAIISampler(population_size=2)
    (tuning,) = tuner.tune([SMALL], device="cpu", trials=8, sampler=sampler)
    assert (tuning.status, tuning.trials) == ("tuned", 8)


def test_a_bad_sampler_is_named(convtune):
    outcome = convtune("tune", SMALL, "--sampler", "grid")
    assert (outcome.status, "default, tpe, random" in outcome.err) == (2, True)
    with pytest.raises(TypeError, match="sampler object"):
        tuner.tune([SMALL], sampler=optuna.samplers.TPESampler)


def test_a_study_holds_the_newest_version_s_trials_of_an_absent_gpu_and_solver(user_db):
    trials = [
        Trial(
            solver="a",
            solver_version=2,
            config={"tile": tile, "idle": idle},
            outcome="ok",
            time_us=tile + idle / 9,
        )
        for tile in (16, 32, 64, 128)
        for idle in range(8)
    ]
    others = [
        replace(trials[0], solver_version=1, time_us=1),
        replace(trials[0], solver="b", config={"lanes": 0}, outcome="wrong", time_us=2),
    ]
    with pytest.raises(tuner.NotTunedError, match="no trials"):
        tuner.study(SMALL)
    assert not user_db.exists()
    Database(user_db).store(Entry(H100, SMALL.key, trials=(*trials, *others)))
    study = tuner.study(SMALL.key, "h100")
    assert (len(study.trials), study.best_value) == (33, 16)
    assert study.best_params == {"solver": "a", "a.tile": 16, "a.idle": 0}
    (failed,) = study.get_trials(states=[optuna.trial.TrialState.FAIL])
    assert (failed.params, failed.user_attrs["outcome"]) == ({"solver": "b", "b.lanes": 0}, "wrong")
    importances = optuna.importance.get_param_importances(study)
    assert importances["a.tile"] > importances["a.idle"]
    with pytest.raises(tuner.NotTunedError, match=f"on cpu; its devices are .*{H100}"):
        tuner.study(SMALL, "cpu")
