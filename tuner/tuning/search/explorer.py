"""Decides which candidate to try next. It never touches a device, so recorded timings can replay it."""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from functools import partial

import optuna

from perfdb import Trial
from tuner.tuning.measure.job import Candidate, Identity
from tuner.tuning.search.parameters import as_params, distributions
from tuner.tuning.search.sampler import CostSampler
from tuner.tuning.search.space import Space

# A solver is never run if its least cost is this many times both the best time and the best cost,
# unless a run is over so soon that it may as well be measured.
HOPELESS_COST_RATIO = 10
NEGLIGIBLE_US = 2000
# Once some other solver has passed, these end a solver's part: each fault or hang costs a new process.
MAX_CRASHES = 3
MAX_FAILURES_WITHOUT_A_PASS = 6


class Explorer:
    """Starts from each solver's favourite and from `hints`. An Optuna study proposes the rest.

    Most points are invalid, and a sampler other than the default cannot know which. So the nearest valid,
    untried config runs in place of its point, and the point is credited with that time.
    """

    def __init__(
        self,
        spaces: Sequence[Space],
        hints: Sequence[Candidate],
        earlier: Sequence[Trial],
        is_compiled: Callable[[Candidate], bool],
        sampler: optuna.samplers.BaseSampler | None = None,
    ) -> None:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._spaces = {space.solver.name: space for space in spaces}
        self._default = CostSampler(spaces, is_compiled)
        self._study = optuna.create_study(sampler=sampler or self._default, pruner=optuna.pruners.NopPruner())
        self._is_default, self._is_stopped = sampler is None, False
        # An exhausted grid calls `stop`, which Optuna itself only allows inside `optimize`.
        vars(self._study)["stop"] = partial(setattr, self, "_is_stopped", True)
        self._ranges = distributions([(s.solver.name, config) for s in spaces for config in s.configs])
        self._tried: dict[str, set[int]] = {name: set() for name in self._spaces}
        self._asked: dict[Identity, optuna.Trial] = {}
        self._outcomes: dict[str, Counter[str]] = {name: Counter() for name in self._spaces}
        self._dropped: set[str] = set()
        self._least_costs_us = {name: space.costs_us.min() for name, space in self._spaces.items()}
        by_cost = sorted(spaces, key=lambda space: space.costs_us[0])
        favourites = [space.candidate(0) for space in by_cost]
        self._seeds = deque([*favourites[:1], *hints[:1], *favourites[1:], *hints[1:]])
        for trial in earlier:
            candidate = Candidate(self._spaces[trial.solver].solver, trial.config)
            self._ask(candidate)
            self.tell(candidate, trial)

    def propose(self) -> Candidate | None:
        """A candidate that was never proposed before. Several may be awaiting `tell`."""
        while self._seeds:
            seed = self._seeds.popleft()
            if seed.identity not in self._asked and self.wants(seed):
                return self._ask(seed)
        solvers = [
            name
            for name in sorted(self._spaces, key=self._least_costs_us.__getitem__)
            if name not in self._dropped and len(self._tried[name]) < len(self._spaces[name].configs)
        ]
        goes_on = (
            self._default.has_proposal(solvers) if self._is_default else solvers and not self._is_stopped
        )
        return self._ask(None, solvers) if goes_on else None

    def wants(self, candidate: Candidate) -> bool:
        """False once its solver has been dropped."""
        return candidate.solver.name not in self._dropped

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        self._study.tell(self._asked[candidate.identity], trial.time_us or math.inf)
        self._default.observe(candidate, trial.time_us or math.inf)
        self._outcomes[trial.solver][trial.outcome] += 1
        self._dropped.update(filter(self._is_lost, self._spaces))

    def _is_lost(self, solver: str) -> bool:
        outcomes = self._outcomes[solver]
        if not any(counts["ok"] for name, counts in self._outcomes.items() if name != solver):
            return False
        if not outcomes:
            rival_us = max(self._default.best_us, min(self._least_costs_us.values()))
            return self._least_costs_us[solver] > max(HOPELESS_COST_RATIO * rival_us, NEGLIGIBLE_US)
        never_passes = not outcomes["ok"] and outcomes.total() >= MAX_FAILURES_WITHOUT_A_PASS
        return never_passes or outcomes["fault"] + outcomes["hang"] >= MAX_CRASHES

    def _ask(self, chosen: Candidate | None, solvers: Sequence[str] = ()) -> Candidate:
        """A new trial: of `chosen`, or else of what the sampler wishes among these solvers."""
        if chosen:
            lows = {name: span.low for name, span in self._ranges.items() if name != "solver"}
            self._study.enqueue_trial(lows | as_params(chosen.solver.name, chosen.config))
        # CMA-ES and QMC need one fixed space, so other samplers give every solver's parameters in each trial.
        trial = self._study.ask({"solver": self._ranges["solver"]} if self._is_default else self._ranges)
        name = trial.params["solver"] if chosen or trial.params["solver"] in solvers else solvers[0]
        space, wish = self._spaces[name], {}
        for parameter in space.solver.parameters:
            span = self._ranges[f"{name}.{parameter}"]
            wish[parameter] = trial.suggest_int(f"{name}.{parameter}", span.low, span.high, log=span.log)
        self._tried[name].add(index := space.nearest(wish, self._tried[name]))
        candidate = space.candidate(index)
        self._asked[candidate.identity] = trial
        self._default.expect(candidate)
        return candidate


class OnePerSolver:
    """Tries each solver until one config passes: its hints first, and then in the order of cost."""

    def __init__(self, spaces: Sequence[Space], hints: Sequence[Candidate], earlier: Sequence[Trial]) -> None:
        self._tried = {trial.identity for trial in earlier}
        self._queues: dict[str, list[Candidate]] = {}
        for space in sorted(spaces, key=lambda space: space.costs_us[0]):
            own = [hint for hint in hints if hint.solver.name == space.solver.name]
            self._queues[space.solver.name] = own + [Candidate(space.solver, c) for c in space.configs]
        passed = {trial.solver for trial in earlier if trial.outcome == "ok"}
        self._due = deque(name for name in self._queues if name not in passed)
        self._failures: Counter[str] = Counter()

    def propose(self) -> Candidate | None:
        while self._due:
            for candidate in self._queues[self._due.popleft()]:
                if candidate.identity not in self._tried:
                    self._tried.add(candidate.identity)
                    return candidate
        return None

    def wants(self, candidate: Candidate) -> bool:
        return True

    def tell(self, candidate: Candidate, trial: Trial) -> None:
        self._failures[trial.solver] += trial.outcome != "ok"
        if trial.outcome != "ok" and self._failures[trial.solver] < MAX_CRASHES:
            self._due.append(trial.solver)
