#!/usr/bin/env python3
"""Hold every solver to the reference on a real GPU, and print each case that fails.

random     edge-leaning problems, with default and sampled configs
shapes     shapes that broke other libraries, and tensors beyond 2^31 elements
sanitize   compute-sanitizer's memcheck and racecheck on every kernel family
"""

import argparse
import itertools
import multiprocessing
import pickle
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from solvers import Device, Launch, Solver, registry
from solvers.cuda.driver import checked, current_gpu, probe_device
from solvers.device import CPU
from solvers.plan import ceil_div
from solvers.reference.base import SMALL_ELEMENTS
from tests.contract.covering import covering_cases
from tests.contract.paths import PATHS, path_cases
from tests.contract.reported import HUGE, REPORTED
from tuner import settings
from tuner.contract.cases import Case, applicable_problems, sampled_cases
from tuner.tuning.api import tune
from tuner.tuning.measure import ListJob
from tuner.tuning.measure.job import Candidate
from tuner.tuning.measure.rig import Layout
from tuner.tuning.measure.supervisor import borrowed_worker

LARGE_ELEMENTS = 2**22  # enough tiles for persistent blocks to go round their loops
CONFIGS_RUN = 4
MAX_LOST_WORKERS = {"hang": 3, "fault": 10}
SANITIZED_CASES = 6
SANITIZERS = {"memcheck": ("--padding", "4096", "--report-api-errors", "no"), "racecheck": ()}


def say(text: str) -> None:
    print(text + "\n", end="", flush=True)  # in one write, since processes share the output


def device_of(options: argparse.Namespace) -> Device:
    return CPU if options.gpu is None else probe_device(options.gpu)


def run_cases(
    batches: Iterable[list[Case]], options: argparse.Namespace, hang_timeout_s: float
) -> Counter[str]:
    """Count the outcomes. A batch shares one problem."""
    jobs = (
        ListJob(
            problem=batch[0].problem,
            candidates=[Candidate(case.solver, case.config) for case in batch],
            timed=False,
            hang_timeout_s=hang_timeout_s,
        )
        for batch in batches
        if batch
    )
    outcomes: Counter[str] = Counter()
    with borrowed_worker(options.gpu, settings.current().cache_dir) as worker:
        for job in worker.run(jobs):
            for trial in job.in_order():
                outcomes[trial.outcome] += 1
                if trial.outcome != "ok":
                    case = f"{job.problem} {trial.solver} {dict(trial.config)}"
                    say(f"{trial.outcome.upper()} {case}: {trial.detail[:300]}")
            is_hopeless = any(outcomes[outcome] >= most for outcome, most in MAX_LOST_WORKERS.items())
            if is_hopeless or time.time() > options.deadline_s:
                outcomes["cut short"] += 1
                break
        worker.stop()
    return outcomes


def random_batches(solver: Solver, options: argparse.Namespace) -> Iterator[list[Case]]:
    device = device_of(options)
    small = applicable_problems(solver, device, options.seed, SMALL_ELEMENTS)
    large = applicable_problems(solver, device, options.seed + 1, LARGE_ELEMENTS if device.is_gpu else 2**17)
    runs = 0
    for drawn, problem in enumerate(itertools.chain.from_iterable(zip(small, small, large, strict=False)), 1):
        batch = sampled_cases(solver, problem, device, CONFIGS_RUN, options.seed)
        runs += len(batch)
        yield batch
        if runs >= options.runs_per_solver and drawn >= options.problems:
            return


def check_random(solver: Solver, options: argparse.Namespace) -> Counter[str]:
    return run_cases(random_batches(solver, options), options, hang_timeout_s=5)


def check_shapes(solvers: list[Solver], options: argparse.Namespace) -> Counter[str]:
    """One at a time, since the largest take a good part of the card's memory."""
    device = device_of(options)
    batches = (
        [
            case
            for solver in solvers
            if solver.is_applicable(problem, device)
            for case in sampled_cases(solver, problem, device, 2, options.seed)
        ]
        for problem in (*REPORTED, *HUGE)
    )
    outcomes = run_cases(batches, options, hang_timeout_s=20)
    if time.time() < options.deadline_s and any(solver.operation == "conv" for solver in solvers):
        outcomes[tune_largest(options)] += 1
    return outcomes


def tune_largest(options: argparse.Namespace) -> str:
    """A search keeps its finalists' buffers too, and must still fit the card."""
    problem = max(REPORTED, key=lambda reported: reported.total_bytes)
    with tempfile.TemporaryDirectory() as folder, settings.options(db=Path(folder, "tuned.db")):
        (tuning,) = tune(problem, trials=8, device=options.gpu)
    say(f"{tuning.status}: {problem}")
    return "ok" if tuning.status == "tuned" else "not tuned"


def launch_cases(ordinal: int, cases: list[Case]) -> None:
    """What the sanitizer watches. Each buffer is an allocation of its own, so that it knows their ends."""
    from cuda.bindings import driver

    from solvers.cuda.executable import Executable

    def allocate(size_bytes: int, offset_bytes: int) -> int:
        address = int(checked(driver.cuMemAlloc(offset_bytes + size_bytes)))
        checked(driver.cuMemsetD8(address, 0, offset_bytes + size_bytes))
        return address + offset_bytes

    with current_gpu(ordinal):
        for case in cases:
            say(str(case))
            problem, plan = case.problem, case.solver.plan(case.problem, probe_device(ordinal), case.config)
            addresses = {"workspace": allocate(plan.workspace_bytes, 0) if plan.workspace_bytes else 0}
            for name, offset_bytes in Layout(problem).offsets_bytes.items():
                addresses[name] = allocate(problem.size_bytes(name), offset_bytes % 16)
            run = Executable(plan, problem.buffers, ordinal, settings.current().kernels, problem.scalars)
            checked(driver.cuCtxSynchronize())
            run(run.in_order(addresses), 0)
            checked(driver.cuCtxSynchronize())


def check_sanitized(solver: Solver, options: argparse.Namespace) -> Counter[str]:
    """Plans that call a library are left out: its kernels are not ours."""
    device = device_of(options)
    chosen = covering_cases(solver, device, SANITIZED_CASES, max_elements=2**14)
    chosen += [
        case for name in PATHS for case in path_cases(name, device)[:1] if case.solver.name == solver.name
    ]
    plans = [(case, solver.plan(case.problem, device, case.config)) for case in chosen]
    plans = [(case, plan) for case, plan in plans if all(isinstance(step, Launch) for step in plan.steps)]
    if not plans:
        return Counter()
    kernels = {kernel for _, plan in plans for kernel in plan.kernels}
    cases = pickle.dumps((options.gpu, [case for case, _ in plans]))

    def sanitize(tool: str) -> str:
        command = [options.sanitizer, "--tool", tool, *SANITIZERS[tool], "--error-exitcode", "1"]
        command += ["--print-limit", "4", sys.executable, __file__, "--launch-cases"]
        try:
            timeout_s = max(options.deadline_s - time.time(), 1)
            child = subprocess.run(
                command, input=cases, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=timeout_s
            )
        except subprocess.TimeoutExpired:
            return "cut short"
        log = child.stdout.decode(errors="replace")
        if child.returncode == 0 and "SUMMARY: 0 " in log:
            say(f"{tool} is clean on {solver.name}: {', '.join(sorted({kernel.name for kernel in kernels}))}")
            return "ok"
        lines = [line for line in log.splitlines() if "Host Frame" not in line]
        say("\n".join([f"{tool.upper()} {solver.name}", *lines[:30]]))
        return f"{tool} errors"

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda kernel: settings.current().kernels.cubin(kernel, device.architecture), kernels))
        return Counter(pool.map(sanitize, SANITIZERS))


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all three")
    parser.add_argument("--only-solver", help="a filter, as in CONVTUNE_FIND_ONLY_SOLVER")
    parser.add_argument("--runs", type=int, default=2200, help="random runs in all")
    parser.add_argument("--problems", type=int, default=0, help="the least random problems for each solver")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--time-limit", type=float, default=150, help="seconds; what is cut short fails")
    parser.add_argument("--gpu", type=int, default=0)
    parser.add_argument(
        "--cpu", dest="gpu", action="store_const", const=None, help="the CPU's solvers instead"
    )
    parser.add_argument("--sanitizer", default=shutil.which("compute-sanitizer"), help="its path")
    options = parser.parse_args()
    options.parts = options.parts or ["random", "shapes", "sanitize"]
    if unknown := set(options.parts) - {"random", "shapes", "sanitize"}:
        parser.error(f"there is no part called {unknown.pop()!r}")
    if options.gpu is None and options.parts != ["random"]:
        parser.error("only the part called random runs on the CPU")
    if "sanitize" in options.parts and not options.sanitizer:
        parser.error("compute-sanitizer is not on the PATH: give --sanitizer")
    options.deadline_s = time.time() + options.time_limit
    return options


def main() -> int:
    options, start_s = parse_options(), time.time()
    device = device_of(options)
    solvers = [
        solver for solver in registry.select(options.only_solver) if any(applicable_problems(solver, device))
    ]
    options.runs_per_solver = ceil_div(options.runs, len(solvers))
    tasks: list[tuple[str, str, Callable[..., Counter[str]], object]] = [
        ("shapes", "all", check_shapes, solvers)
    ]
    tasks += [("random", solver.name, check_random, solver) for solver in solvers]
    tasks += [("sanitize", solver.name, check_sanitized, solver) for solver in solvers]
    totals: dict[str, Counter[str]] = {part: Counter() for part in options.parts}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        started = [
            (part, name, pool.submit(check, subject, options))
            for part, name, check, subject in tasks
            if part in totals
        ]
        lines = []
        for part, name, future in started:
            if error := future.exception():
                say(f"ERROR {part} {name}: {error.__cause__ or error}")
            outcomes = Counter(["error"]) if error else future.result()
            totals[part] += outcomes
            lines.append(f"{part:9}{name:28}{dict(outcomes)}")
    lines += [f"{part:9}{'total':28}{dict(outcomes)}" for part, outcomes in totals.items()]
    passed = all(set(outcomes) == {"ok"} for outcomes in totals.values())
    say(
        "\n".join(
            [*lines, f"{'passed' if passed else 'FAILED'} on {device.name} in {time.time() - start_s:.0f} s"]
        )
    )
    return 0 if passed else 1


if __name__ == "__main__":
    if sys.argv[1:] == ["--launch-cases"]:
        launch_cases(*pickle.load(sys.stdin.buffer))
    else:
        sys.exit(main())
