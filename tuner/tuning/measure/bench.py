"""What a job can do in the worker: try candidates and race them, under the supervisor's watch."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from perfdb import Trial
from solvers.cuda import pool
from solvers.cuda.compiler import CompileError, KernelCache
from solvers.device import CPU
from solvers.plan import Kernel, Plan
from tuner.tuning.measure.cpu import CpuRig
from tuner.tuning.measure.job import Candidate, Identity, Job
from tuner.tuning.measure.rig import Inspection, Rig, Stopwatch, set_count

if TYPE_CHECKING:
    from tuner.tuning.measure.gpu import Gpu

FIRST_TIMING_US = 2000  # spent on a candidate's first timing, unless one call takes longer
FIRST_TIMING_CALLS = 10
RACE_US = 10_000  # the same for each finalist
RACE_CALLS = 8
RACE_ROUNDS = range(3, 8)
SLOWEST_OVER_COST = 100  # a long call is no hang while its cost explains it
LOADING_TIMEOUT_S = 120.0  # a library's first use reads hundreds of megabytes
OVERRUN_S = 1.0  # how long past the time limit a running candidate may go on


class WrongResult(Exception):
    def __init__(self, detail: str, error: float) -> None:
        super().__init__(detail)
        self.error = error


class SpoiledContext(BaseException):
    """Only a new process can use the GPU again."""


class _Passed(NamedTuple):
    run: Any
    checksum: int


def describe(error: BaseException) -> str:
    return f"{'MemoryError' if isinstance(error, MemoryError) else type(error).__name__}: {error}"


class Bench:
    """Serves one job. Every trial lands in `job.trials`, here and in the supervisor."""

    def __init__(self, job: Job, gpu: "Gpu | None", cache: KernelCache, tell: Callable[..., None]) -> None:
        self._job, self._gpu, self._cache, self._tell = job, gpu, cache, tell
        self.device = gpu.device if gpu else CPU
        self.toolchain = gpu.toolchain if gpu else f"NumPy {np.__version__}"
        self._rig_kernels = gpu.rig_kernels(job.problem) if gpu else []
        self._rig: Rig | None = None
        self._is_tainted = False  # a stray write may have reached the inputs or the reference
        self._plans: dict[Identity, Plan | Exception] = {}
        self._costs_us: dict[Identity, float] = {}
        self._passed: dict[Identity, _Passed] = {}
        self._deadline_s: float | None = None
        self.has_fallback = False  # whether the job could end now with a result

    def time_left_s(self) -> float:
        """The clock starts with the first question."""
        if self._deadline_s is None:
            limit_s = math.inf if self._job.time_limit_s is None else self._job.time_limit_s
            self._deadline_s = time.monotonic() + limit_s - self._job.elapsed_s
        return self._deadline_s - time.monotonic()

    @property
    def compiler_is_busy(self) -> bool:
        return pool.backlog_per_compiler() >= 1

    def is_compiled(self, candidate: Candidate) -> bool:
        """Whether trying it would start no compilation."""
        architecture = self.device.architecture
        return all(pool.is_started(kernel, self._cache, architecture) for kernel in self._kernels(candidate))

    def compiling(self, candidate: Candidate) -> list[Future[None]]:
        """Start to compile what the candidate needs. It can be tried once this is empty."""
        kernels = (*self._rig_kernels, *self._kernels(candidate))
        builds = pool.start(kernels, self._cache, self.device.architecture)
        return [build for build in builds if not build.done()]

    def _kernels(self, candidate: Candidate) -> tuple[Kernel, ...]:
        if candidate.identity not in self._plans:
            arguments = (self._job.problem, self.device, candidate.config)
            try:
                self._costs_us[candidate.identity] = candidate.solver.cost_us(*arguments)
                self._plans[candidate.identity] = candidate.solver.plan(*arguments)
            except Exception as error:
                self._plans[candidate.identity] = error
        plan = self._plans[candidate.identity]
        return plan.kernels if isinstance(plan, Plan) else ()

    def trial(self, candidate: Candidate, meanwhile: Callable[[], None] | None = None) -> Trial:
        """Check a candidate, and time it once if it is right. `meanwhile` runs while the GPU times it."""
        rig, stopwatch = self._loaded_rig(), None
        with self._watching(candidate):
            inspection = self._check(candidate, rig)
            run, calls = self._passed[candidate.identity].run, _first_calls(inspection.longest_us)
            if not self._job.timed:
                return self._record(candidate, "ok", error=inspection.comparison.error)
            stopwatch = rig.stopwatch(run, calls).start()
        if not stopwatch:
            return self._job.trials[candidate.identity]
        if meanwhile:
            meanwhile()
        with self._watching(candidate):
            time_us = _finished(stopwatch)
            if _first_calls(time_us) > 2 * calls:  # the first call had paid for loading code
                time_us = _finished(rig.stopwatch(run, _first_calls(time_us)).start())
            self._record(candidate, "ok", time_us=time_us, error=inspection.comparison.error)
        return self._job.trials[candidate.identity]

    def race(self, finalists: Sequence[Candidate]) -> None:
        """Time candidates that passed again, in turns and over the whole ring, then check them again."""
        rig, trials = self._loaded_rig(), self._job.trials
        slowest_us = max(trials[finalist.identity].time_us or 0 for finalist in finalists)
        whole_rings = rig.sets * math.ceil(RACE_CALLS / rig.sets)
        calls = max(1, min(whole_rings, int(RACE_US / RACE_ROUNDS.start / slowest_us)))
        rounds = min(max(int(RACE_US / calls / slowest_us), RACE_ROUNDS.start), RACE_ROUNDS[-1])
        stopwatches: dict[Candidate, Stopwatch] = {}
        samples: dict[Candidate, list[float]] = {finalist: [] for finalist in finalists}

        def still_in() -> Iterator[Candidate]:
            return (finalist for finalist in finalists if trials[finalist.identity].outcome == "ok")

        # A stray write by one finalist renews the rig, and the others must then be bound to it again.
        while unbound := [finalist for finalist in still_in() if finalist.identity not in self._passed]:
            with self._watching(unbound[0]):
                self._check(unbound[0], rig)
            rig = self._loaded_rig()
        for candidate in still_in():  # only now, since a graph holds the workspace's address
            with self._watching(candidate):
                stopwatches[candidate] = rig.stopwatch(self._passed[candidate.identity].run, calls)
        for _ in range(rounds):
            for candidate in still_in():
                with self._watching(candidate):
                    samples[candidate].append(stopwatches[candidate].start().time_us())
        for stopwatch in stopwatches.values():
            stopwatch.close()
        for candidate in still_in():
            rig = self._loaded_rig()
            with self._watching(candidate):
                error = self._check(candidate, rig).comparison.error
                self._record(candidate, "ok", time_us=statistics.median(samples[candidate]), error=error)

    def torch_us(self) -> float | None:
        """None if PyTorch cannot run the problem, or has already cost this job a worker."""
        if self._job.setbacks:
            return None
        self.close()
        self._tell("watch", None, LOADING_TIMEOUT_S, False)
        from tuner.tuning.measure.torch_peer import time_torch_here

        return time_torch_here(self._job.problem, self._gpu.ordinal if self._gpu else None)

    def close(self) -> None:
        if self._rig:
            self._rig.close()
        self._rig, self._is_tainted = None, False
        self._passed.clear()

    def _loaded_rig(self) -> Rig:
        """Not under watch: no candidate is to blame for what goes wrong here."""
        if self._is_tainted:
            self.close()
        if not self._rig:
            problem, sets = self._job.problem, set_count(self._job.problem) if self._job.timed else 1
            self._rig = self._gpu.rig(problem, sets) if self._gpu else CpuRig(problem)
        return self._rig

    def _check(self, candidate: Candidate, rig: Rig) -> Inspection:
        earlier = self._passed.get(candidate.identity)
        if earlier:
            run = earlier.run
        else:
            plan = self._plans[candidate.identity]
            if isinstance(plan, Exception):
                raise CompileError(describe(plan))
            for build in pool.start(plan.kernels, self._cache, self.device.architecture):
                build.result()  # raises what the compiler said, where binding would compile again
            self._watch(candidate, LOADING_TIMEOUT_S)
            run = rig.bind(plan)
            self._watch(candidate)
        inspections = [rig.inspect(run) for _ in range(2 if self._job.problem.deterministic else 1)]
        for inspection in inspections:
            if inspection.wrote_elsewhere:
                self._is_tainted = True
                raise WrongResult("it wrote outside its result and workspace", inspection.comparison.error)
            if not inspection.comparison:
                raise WrongResult(str(inspection.comparison), inspection.comparison.error)
        checksums = {seen.checksum for seen in (*inspections, earlier) if seen}
        if self._job.problem.deterministic and len(checksums) > 1:
            raise WrongResult("its result differs from run to run", inspection.comparison.error)
        self._passed[candidate.identity] = _Passed(run, inspection.checksum)
        return inspection

    def _watch(self, candidate: Candidate, least_s: float = 0) -> None:
        """Name the suspect, should this process now die or fall silent."""
        cost_s = self._costs_us.get(candidate.identity, 0) / 1e6
        timeout_s = max(least_s, self._job.hang_timeout_s + SLOWEST_OVER_COST * cost_s)
        cutoff_s = max(self.time_left_s(), 0) + OVERRUN_S if self.has_fallback else math.inf
        self._tell("watch", self._trial(candidate, "hang"), min(timeout_s, cutoff_s), cutoff_s < timeout_s)

    @contextlib.contextmanager
    def _watching(self, candidate: Candidate) -> Iterator[None]:
        """Whatever goes wrong inside becomes the candidate's outcome."""
        self._watch(candidate)
        try:
            yield
        except WrongResult as wrong:
            self._record(candidate, "wrong", error=wrong.error, detail=str(wrong))
        except Exception as error:
            outcomes = {MemoryError: "out-of-memory", CompileError: "compile-error"}
            outcome = next((name for kind, name in outcomes.items() if isinstance(error, kind)), "fault")
            self._record(candidate, outcome, detail=describe(error))
            if self._gpu and not self._gpu.is_sound():
                raise SpoiledContext from error
        else:
            self._tell("watch", None, math.inf, False)

    def _trial(self, candidate: Candidate, outcome: str, **fields: Any) -> Trial:
        plan, earlier = self._plans[candidate.identity], self._job.trials.get(candidate.identity)
        fields["workspace_bytes"] = plan.workspace_bytes if isinstance(plan, Plan) else 0
        fields["ordinal"] = earlier.ordinal if earlier else len(self._job.trials)
        return candidate.trial(outcome, toolchain=self.toolchain, **fields)

    def _record(self, candidate: Candidate, outcome: str, **fields: Any) -> Trial:
        trial = self._job.trials[candidate.identity] = self._trial(candidate, outcome, **fields)
        self._tell("trial", trial)
        return trial


def _first_calls(time_us: float) -> int:
    return max(1, min(FIRST_TIMING_CALLS, int(FIRST_TIMING_US / time_us)))


def _finished(stopwatch: Stopwatch) -> float:
    with contextlib.closing(stopwatch):
        return stopwatch.time_us()
