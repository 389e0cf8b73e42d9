import itertools
import random
from types import SimpleNamespace

import numpy as np
import optuna
import pytest

from tuner.tuning.measure.job import Candidate
from tuner.tuning.search.explorer import Explorer
from tuner.tuning.search.space import Space


def space_of(name, cost_us, sizes=(6, 6, 6, 4)):
    """A third of the points are invalid, and costs rise with the sum of a point's values."""
    solver = SimpleNamespace(
        name=name, version=1, parameters={f"p{i}": tuple(range(n)) for i, n in enumerate(sizes)}
    )
    points = sorted((p for p in itertools.product(*map(range, sizes)) if (p[0] + p[1]) % 3 != 2), key=sum)
    configs = [dict(zip(solver.parameters, point, strict=True)) for point in points]
    return Space(solver, configs, cost_us * (1 + 0.02 * np.sum(points, axis=1)))


def explore(spaces, time_us, budget, hints=(), earlier=(), is_compiled=lambda candidate: True, sampler=None):
    """A time of None is a fault."""
    explorer, trials = Explorer(spaces, hints, earlier, is_compiled, sampler), []
    while len(trials) < budget and (candidate := explorer.propose()):
        measured_us = time_us(candidate.solver.name, *candidate.config.values())
        trials.append(candidate.trial("ok" if measured_us else "fault", time_us=measured_us))
        explorer.tell(candidate, trials[-1])
    return trials


def bowl(solver, a, b, c, d):
    return 50 * (1 + 0.03 * ((a - 3) ** 2 + (b - 1) ** 2 + (c - 2) ** 2) + 0.1 * (d != 2))


def test_it_finds_an_optimum_that_the_ranking_misses():
    space = space_of("a", 50)
    trials = explore([space], bowl, 32)
    assert min(trial.time_us for trial in trials) == 50
    assert min(bowl("a", *config.values()) for config in space.configs[:32]) > 53


def test_it_proposes_only_valid_configs_and_none_twice_even_across_searches():
    space, noise = space_of("a", 50, (4, 3, 3)), random.Random(0)
    first = explore([space], lambda *_: noise.uniform(50, 55), 10)
    second = explore([space], lambda *_: noise.uniform(50, 55), 1000, earlier=first)
    assert sorted(tuple(t.config.values()) for t in first + second) == sorted(space.indices)


def test_it_starts_with_the_favourites_and_the_hints():
    cheap, dear = space_of("cheap", 40), space_of("dear", 60)
    hints = [Candidate(dear.solver, dear.configs[place]) for place in (99, 0, 77)]
    trials = explore([dear, cheap], bowl, 4, hints)
    wanted = [("cheap", cheap.configs[0]), *(("dear", dear.configs[place]) for place in (99, 0, 77))]
    assert [(trial.solver, trial.config) for trial in trials] == wanted


def test_the_budget_goes_to_the_solver_that_measures_fastest():
    spaces = [space_of("overrated", 40), space_of("underrated", 80), space_of("hopeless", 9000)]
    trials = explore(
        spaces, lambda solver, *point: bowl(solver, *point) * (3 if solver == "overrated" else 1), 32
    )
    solvers = [trial.solver for trial in trials]
    assert (solvers.count("hopeless"), solvers.count("overrated") <= 2) == (0, True)


def test_a_solver_that_keeps_crashing_is_dropped_unless_it_is_the_only_hope():
    def time_us(solver, *point):
        return None if solver == "broken" else bowl(solver, *point)

    beside_another = explore([space_of("broken", 10), space_of("sound", 50)], time_us, 32)
    assert [trial.solver for trial in beside_another].count("broken") == 3
    assert len(explore([space_of("broken", 10)], time_us, 10)) == 10


def test_compiled_configs_are_preferred_but_a_clear_gain_is_still_compiled_for():
    def run(is_compiled):
        trials = explore([space_of("a", 50)], bowl, 32, is_compiled=is_compiled)
        return sum(trial.config["p2"] != 0 for trial in trials), min(trial.time_us for trial in trials)

    (cold_kernels, cold_us), (warm_kernels, _) = run(lambda each: each.config["p2"] == 0), run(lambda _: True)
    assert cold_kernels < warm_kernels
    assert cold_us < bowl("a", 3, 1, 0, 2)


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
@pytest.mark.parametrize("name", ["TPE", "Random", "QMC", "NSGAII"])
def test_any_sampler_spends_each_trial_on_a_new_valid_config(name):
    spaces = [space_of("a", 50, (4, 3, 3)), space_of("b", 55, (3, 2)), space_of("c", 60, (1, 1))]

    def run(budget, earlier=()):
        sampler = getattr(optuna.samplers, f"{name}Sampler")(seed=0)
        return explore(
            spaces,
            lambda _, *p: None if p == (1, 2, 0) else 50 + sum(p),
            budget,
            earlier=earlier,
            sampler=sampler,
        )

    trials = (first := run(12)) + run(1000, first)
    tried = [(trial.solver, tuple(trial.config.values())) for trial in trials]
    assert sorted(tried) == sorted((space.solver.name, point) for space in spaces for point in space.indices)


def test_a_sampler_learns_from_the_times():
    def late_mean_us(sampler):
        return np.mean([t.time_us for t in explore([space_of("a", 50)], bowl, 48, sampler=sampler)[24:]])

    assert late_mean_us(optuna.samplers.TPESampler(seed=0)) < 0.9 * late_mean_us(
        optuna.samplers.RandomSampler(0)
    )


def test_a_grid_is_run_at_its_own_points_or_beside_them_and_then_ends():
    spaces = [space_of("a", 50, (6, 6)), space_of("b", 60, (1, 2))]
    points = {"solver": ["a"], "a.p0": [3, 5], "a.p1": [3], "b.p0": [0], "b.p1": [0]}
    trials = explore(spaces, lambda *_: 50, 9, sampler=optuna.samplers.GridSampler(points, seed=0))
    after_the_favourites = sorted(tuple(trial.config.values()) for trial in trials[2:])
    assert after_the_favourites == [(3, 3), (4, 3)]  # (5, 3) is invalid
