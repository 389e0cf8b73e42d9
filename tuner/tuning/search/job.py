"""One problem's search, as it runs in the worker: explore, race the finalists, and sum up."""

import pickle
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import TYPE_CHECKING

from perfdb import Record, Search, Trial, best_records
from solvers.solver import Solver
from tuner.tuning.measure.job import Candidate, Identity, Job, Steps

if TYPE_CHECKING:
    from tuner.tuning.measure.bench import Bench
    from tuner.tuning.search.explorer import Explorer, OnePerSolver
    from tuner.tuning.search.space import Space

DEFAULT_TRIALS = 48
MAX_COMPILING = 8  # candidates of one search that may wait for the compiler
FEW_COMPILING = 3  # the same, while every core is compiling
FIRST_UNHURRIED_TRIALS = 8  # later proposals are made while the GPU works, without its latest time
FINALISTS = 4
FINALIST_MARGIN = 1.15
MAX_RACES = 3
RACE_SHARE = 0.15  # of a time limit


@dataclass(frozen=True)
class Findings:
    records: tuple[Record, ...]
    search: Search
    warnings: list[str]


@dataclass(kw_only=True, eq=False)
class SearchJob(Job):
    """`trials` starts with what is stored, and the result is a `Findings`."""

    solvers: list[Solver]
    hints: list[Candidate]
    trial_budget: int
    allowance: int  # of new trials: the budget, less what earlier searches have spent
    is_filtered: bool
    workspace_limit_bytes: int | None
    one_per_solver: bool = False  # what the find mode "normal" times
    with_torch: bool | None = False  # None: if it is installed
    sampler: bytes | None = None  # pickled, so that each search starts it afresh
    stored_records: list[Record] = field(default_factory=list)
    stored_trials: int = 0

    @property
    def new_trials(self) -> int:
        return len(self.trials) - self.stored_trials

    @property
    def has_winner(self) -> bool:
        return bool(self.result and self.result.records)

    def steps(self, bench: "Bench") -> Steps:
        from tuner.tuning.search.explorer import Explorer, OnePerSolver

        bench.time_left_s()
        spaces, warnings = self._spaces(bench)
        if not any(space.configs for space in spaces.values()):
            raise RuntimeError("; ".join(warnings) or "no config is within the workspace limit")
        hints = [hint for hint in self.hints if _holds(spaces, hint)]
        offered = [space for space in spaces.values() if space.configs]
        start = (offered, hints, self._own_trials(spaces))
        sampler = pickle.loads(self.sampler) if self.sampler else None
        explorer = (
            OnePerSolver(*start) if self.one_per_solver else Explorer(*start, bench.is_compiled, sampler)
        )
        ran_out_of_time = yield from self._explore(bench, explorer, any(self._passed(spaces)))

        default = min(offered, key=lambda space: space.costs_us[0]).candidate(0)
        raced = yield from self._race(bench, spaces, default)

        records = self._records(spaces, raced)
        is_narrowed = self.is_filtered or self.workspace_limit_bytes is not None or self.one_per_solver
        is_cut_short = ran_out_of_time or (self.trial_budget < DEFAULT_TRIALS and explorer.propose())
        default_trial = self.trials.get(default.identity)
        search = Search(
            solvers={name: space.solver.version for name, space in spaces.items()},
            complete=not (is_narrowed or is_cut_short or warnings),
            trial_budget=0 if self.one_per_solver else self.trial_budget,
            time_limit_s=self.time_limit_s if ran_out_of_time else None,
            workspace_limit_bytes=self.workspace_limit_bytes,
            default_us=default_trial.time_us if default_trial else None,
            torch_us=self._torch_us(bench, warnings),
            toolchain=bench.toolchain,
        )
        return Findings(records, search, warnings)

    def _spaces(self, bench: "Bench") -> tuple[dict[str, "Space"], list[str]]:
        from tuner.tuning.search.space import Space

        spaces, warnings = {}, []
        for solver in self.solvers:
            try:
                known = [hint.config for hint in self.hints if hint.solver.name == solver.name]
                known += [
                    t.config for t in self.trials.values() if t.identity[:2] == (solver.name, solver.version)
                ]
                valid = [config for config in known if solver.accepts(self.problem, bench.device, config)]
                spaces[solver.name] = Space.of(
                    solver, self.problem, bench.device, self.workspace_limit_bytes, valid
                )
            except Exception as error:
                warnings.append(f"{solver.name} could not list its configs: {error!r}")
        return spaces, warnings

    def _own_trials(self, spaces: dict[str, "Space"]) -> list[Trial]:
        """The trials of configs that today's solvers offer."""
        return [trial for trial in self.trials.values() if _holds(spaces, trial)]

    def _passed(self, spaces: dict[str, "Space"]) -> list[Record]:
        passed = (t.as_record() for t in self._own_trials(spaces) if t.outcome == "ok" and t.time_us)
        return sorted(passed, key=lambda record: record.time_us)

    def _explore(self, bench: "Bench", explorer: "Explorer | OnePerSolver", has_passed: bool) -> Steps:
        """Returns whether the time limit ended it. Until something has passed, it does not."""
        waiting: list[Candidate] = []
        bench.has_fallback = has_passed

        def ready() -> Candidate | None:
            return next((candidate for candidate in waiting if not bench.compiling(candidate)), None)

        def top_up(running: int = 1) -> None:
            """Propose until something can run. What must first be compiled waits its turn."""
            waiting[:] = filter(explorer.wants, waiting)
            width = FEW_COMPILING if bench.compiler_is_busy else MAX_COMPILING
            room = min(width, self.allowance - self.new_trials - running)
            while len(waiting) < room and not ready() and (candidate := explorer.propose()):
                waiting.append(candidate)

        while True:
            top_up(running=0)
            if not waiting:
                return False
            if bench.has_fallback and bench.time_left_s() <= RACE_SHARE * (self.time_limit_s or 0):
                return True
            if candidate := ready():
                waiting.remove(candidate)
                trial = bench.trial(candidate, top_up if self.new_trials >= FIRST_UNHURRIED_TRIALS else None)
                explorer.tell(candidate, trial)
                bench.has_fallback |= trial.outcome == "ok"
            else:
                yield [build for candidate in waiting for build in bench.compiling(candidate)]

    def _race(self, bench: "Bench", spaces: dict[str, "Space"], default: Candidate) -> Steps:
        """Race until the leader is one that has raced. Returns those that did."""
        raced: set[Identity] = set()
        for _ in range(MAX_RACES if self.new_trials or not self.stored_records else 0):
            finalists = self._finalists(spaces, default)
            if not finalists or finalists[0].identity in raced or bench.time_left_s() <= 0:
                break
            for finalist in finalists:
                while awaited := bench.compiling(finalist):
                    if bench.time_left_s() <= 0:
                        return raced
                    yield awaited
            bench.race(finalists)
            raced.update(finalist.identity for finalist in finalists)
        return raced

    def _finalists(self, spaces: dict[str, "Space"], default: Candidate) -> list[Candidate]:
        """The fastest few, and the two that the winner will be compared with if they come close."""
        passed = self._passed(spaces)
        rivals = {default.identity, *(record.identity for record in self.stored_records[:1])}
        return [
            Candidate(spaces[record.solver].solver, record.config)
            for place, record in enumerate(passed)
            if record.time_us <= FINALIST_MARGIN * passed[0].time_us
            and (place < FINALISTS or record.identity in rivals)
        ]

    def _records(self, spaces: dict[str, "Space"], raced: set[Identity]) -> tuple[Record, ...]:
        """A config that sat out the race cannot beat its winner."""
        stored = {record.identity: record for record in self.stored_records}
        passed = [
            record if record.identity in raced else stored.get(record.identity, record)
            for record in self._passed(spaces)
        ]
        finishers = [record for record in passed if record.identity in raced]
        winner_us = finishers[0].time_us if finishers else 0
        fair = [record for record in passed if record.identity in raced or record.time_us > winner_us]
        # An earlier record that lost goes along, so that its new time replaces its old one.
        return (*best_records(fair), *(record for record in finishers if record.identity in stored))

    def _torch_us(self, bench: "Bench", warnings: list[str]) -> float | None:
        if not (find_spec("torch") if self.with_torch is None else self.with_torch):
            return None
        try:
            return bench.torch_us()
        except Exception as error:
            warnings.append(f"PyTorch could not be timed: {error!r}")
            return None


def _holds(spaces: dict[str, "Space"], item: Candidate | Trial) -> bool:
    space = spaces.get(item.identity[0])
    return (
        space is not None
        and item.identity[1] == space.solver.version
        and item.config.keys() == space.solver.parameters.keys()
        and space.point(item.config) in space.indices
    )
