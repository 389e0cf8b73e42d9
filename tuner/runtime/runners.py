"""Makes the chosen solution ready to run, as a function of addresses and a stream."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator

import numpy as np

from solvers.cuda.driver import checked, current_gpu
from solvers.device import Device
from solvers.plan import BUFFERS, HostCall
from solvers.problem import Problem
from solvers.reference import dense_array
from tuner.runtime import misses
from tuner.runtime.choice import Choice, Solution
from tuner.runtime.find import NotTunedError, resolve
from tuner.settings import Settings, log

Run = Callable[[tuple[int, ...], int], None]


def _is_capturing(ordinal: int | None, stream: int) -> bool:
    if ordinal is None:
        return False
    from cuda.bindings import driver

    with current_gpu(ordinal):
        failed, status = driver.cuStreamIsCapturing(stream)
    return bool(failed or status)  # asking about the default stream fails while another one captures


def choose(problem: Problem, device: Device, ordinal: int | None, stream: int, settings: Settings) -> Choice:
    """Apply the find mode for a call, and note the problem if it has no record."""
    may_time = settings.find_mode != "fast" and not _is_capturing(ordinal, stream)
    try:
        choice = resolve(problem, device, ordinal, settings, may_time)
    except NotTunedError:
        misses.note(problem, settings.db)
        raise
    if choice.best.source == "predicted":
        misses.note(problem, settings.db)
    return choice


def _on_cpu(solution: Solution) -> Run:
    problem = solution.problem
    sizes_bytes = {name: problem.size_bytes(name) for name in (*problem.inputs, problem.result)}

    def run(addresses: tuple[int, ...], stream: int) -> None:
        def memory(name: str, size_bytes: int) -> np.ndarray:
            return np.asarray((ctypes.c_uint8 * size_bytes).from_address(addresses[BUFFERS.index(name)]))

        arrays = {name: dense_array(problem, name, memory(name, size)) for name, size in sizes_bytes.items()}
        if solution.workspace_bytes:
            arrays["workspace"] = memory("workspace", solution.workspace_bytes)
        for step in solution.plan.steps:
            assert isinstance(step, HostCall), "a plan for a GPU cannot run on the CPU"
            step.run(arrays)

    return run


@contextlib.contextmanager
def _despite_capture(ordinal: int) -> Iterator[None]:
    """Loading a kernel or a library may allocate, which would otherwise break a capture in any thread."""
    from cuda.bindings import driver

    with current_gpu(ordinal):
        relaxed = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous = checked(driver.cuThreadExchangeStreamCaptureMode(relaxed))
        try:
            yield
        finally:
            driver.cuThreadExchangeStreamCaptureMode(previous)


def _on_gpu(solution: Solution, ordinal: int, settings: Settings) -> Run:
    from solvers.cuda.executable import Executable

    with _despite_capture(ordinal):
        return Executable(solution.plan, ordinal, settings.kernels)


def load(choice: Choice, ordinal: int | None, settings: Settings) -> tuple[Solution, Run]:
    """The first solution that loads here: a record may come from another toolchain, or lack its library."""
    solution, others = choice.best, iter(choice.others)
    try:
        run = _on_cpu(solution) if ordinal is None else _on_gpu(solution, ordinal, settings)
    except (RuntimeError, ImportError, OSError) as error:
        if not (following := next(others, None)):
            raise
        log.warning(
            "%s: %s cannot be loaded, so %s is next: %s",
            solution.problem,
            solution.solver,
            following.solver,
            error,
        )
        return load(Choice(following, others), ordinal, settings)
    log.info("%s: %s [%s], %s", solution.problem, solution.solver, solution.config_text, solution.source)
    return solution, run
