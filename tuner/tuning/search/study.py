"""`tuner.study`: stored trials, for Optuna's plots, importances and dashboard."""

import optuna
from optuna.trial import TrialState

from perfdb import Database
from solvers.device import Device, named_device
from solvers.problem import Problem, as_problem
from tuner import settings
from tuner.devices import callers_ordinal, device_at, ordinals_named
from tuner.select.choice import NotTunedError
from tuner.select.defaults import with_defaults
from tuner.tuning.search.parameters import as_params, distributions


def study(problem: Problem | str, device: Device | str | int | None = None) -> optuna.Study:
    """A problem's trials as a new study in memory. A device that is given by name need not be present."""
    key, database = as_problem(problem).key, Database(settings.current().db)
    models = database.devices() if database.path.exists() else []
    model = device.name if isinstance(device, Device) else str(device)
    if device is None or model.removeprefix("cuda:").isdecimal():
        model = device_at(callers_ordinal() if device is None else ordinals_named(model)[0]).name
    elif model not in models and not isinstance(device, Device):
        model = named_device(model).name
    trials = with_defaults(database.read(model, key)).trials if models else ()
    if not trials:
        raise NotTunedError(f"{database.path} has no trials of {key} on {model}; its devices are {models}")
    newest = dict(sorted((trial.solver, trial.solver_version) for trial in trials))
    trials = tuple(trial for trial in trials if trial.solver_version == newest[trial.solver])
    ranges = distributions([(trial.solver, trial.config) for trial in trials])
    result = optuna.create_study(study_name=f"{key} on {model}")
    for trial in trials:
        params = as_params(trial.solver, trial.config)
        time_us = trial.time_us if trial.outcome == "ok" else None
        as_optuna = optuna.create_trial(
            state=TrialState.COMPLETE if time_us else TrialState.FAIL,
            value=time_us,
            params=params,
            distributions={name: ranges[name] for name in params},
            user_attrs={"outcome": trial.outcome, "detail": trial.detail},
        )
        result.add_trial(as_optuna)
    return result
