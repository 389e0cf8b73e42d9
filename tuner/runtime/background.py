"""Compiles kernels beside the program. Each of a few threads feeds one compiler process."""

import atexit
import contextlib
import os
import random
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

from solvers.cuda.compiler import KernelCache
from solvers.cuda.compiler_process import CompilerProcess
from solvers.plan import Kernel, Plan

MOST_COMPILERS = 12
IDLE_S = 5.0  # then a compiler ends, and gives its memory back
_EXIT_PATIENCE_S = 5.0

# Gives a kernel's binary: (cache, kernel, architecture).
_Compile = Callable[[KernelCache, Kernel, str], bytes]
_Job = Callable[[_Compile], Any]


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # past a container's quota, the program is throttled too
        quota_us, period_us = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota_us // period_us)
    return cores


class _Pool:
    def __init__(self) -> None:
        ranks_text = os.environ.get("LOCAL_WORLD_SIZE", "")  # as torchrun sets it
        self._ranks = max(1, int(ranks_text)) if ranks_text.isdecimal() else 1
        self._most_threads = max(1, min(MOST_COMPILERS, (_cores() - 1) // self._ranks))
        self._random = random.Random()
        self._changed = threading.Condition()
        self._queue: list[tuple[_Job, Future[None]]] = []
        self._compilers: set[CompilerProcess] = set()
        self._threads = self._unfinished = self._loading = 0
        self._is_stopped = False
        self._started: list[threading.Thread] = []
        self.futures: dict[Hashable, Future[None]] = {}  # kept, so that what failed is not tried again

    def submit(self, key: Hashable, job: _Job) -> Future[None]:
        with self._changed:
            if key not in self.futures:
                self.futures[key] = Future()
                self._queue.append((job, self.futures[key]))
                self._unfinished += 1
                self._changed.notify_all()
                if self._threads < min(self._unfinished, self._most_threads):
                    with contextlib.suppress(RuntimeError):  # no thread can start while Python exits
                        thread = threading.Thread(target=self._work, name="convtune-compile", daemon=True)
                        thread.start()
                        self._started.append(thread)
                        self._threads += 1
            return self.futures[key]

    def _next(self) -> tuple[_Job, Future[None]] | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._queue or self._is_stopped, IDLE_S) and not self._is_stopped:
                # Ranks want the same kernels at the same time. In different orders, they share the work.
                return self._queue.pop(self._random.randrange(len(self._queue)) if self._ranks > 1 else 0)
            self._threads -= 1
            return None

    def _work(self) -> None:
        own: list[CompilerProcess] = []

        def compile_kernel(kernels: KernelCache, kernel: Kernel, architecture: str) -> bytes:
            try:
                if not (own and own[-1].is_alive):
                    own.append(CompilerProcess())
                    self._compilers.add(own[-1])
                    own[-1].await_start()
            except OSError:
                with self.in_library():
                    return kernels.cubin(kernel, architecture)
            return own[-1].cubin(kernels, kernel, architecture)

        while taken := self._next():
            job, future = taken
            try:
                job(compile_kernel)
                future.set_result(None)
            except Exception as error:
                future.set_exception(error)
            with self._changed:
                self._unfinished -= 1
                self._changed.notify_all()
        for compiler in own:
            self._compilers.discard(compiler)
            compiler.close()

    @contextlib.contextmanager
    def in_library(self) -> Any:
        """A thread that is inside the driver or NVRTC while the process exits can crash it."""
        with self._changed:
            if self._is_stopped:
                raise RuntimeError("the program is exiting")
            self._loading += 1
        try:
            yield
        finally:
            with self._changed:
                self._loading -= 1
                self._changed.notify_all()

    def wait(self, timeout_s: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not self._unfinished or self._is_stopped, timeout_s)

    def stop(self) -> None:
        with self._changed:
            self._is_stopped = True
            for compiler in list(self._compilers):
                compiler.kill()
            self._changed.notify_all()
        for thread in self._started:
            thread.join(_EXIT_PATIENCE_S)


_pool = _Pool()


def _start_afresh() -> None:
    """A forked child has none of the threads, and must leave its parent's compilers alone."""
    global _pool
    _pool = _Pool()


os.register_at_fork(after_in_child=_start_afresh)
atexit.register(lambda: _pool.stop())


def _compile(context: Any, kernels: KernelCache, kernel: Kernel, compile_kernel: _Compile) -> None:
    compile_kernel(kernels, kernel, context.device.architecture)


def uncompiled(plan: Plan, context: Any, kernels: KernelCache) -> list[Kernel]:
    architecture = context.device.architecture
    return [
        kernel
        for kernel in dict.fromkeys(plan.kernels)
        if kernel not in context.functions and not kernels.contains(kernel, architecture)
    ]


def request(plan: Plan, context: Any, kernels: KernelCache) -> list[Future[None]]:
    """Start on what the plan lacks. Gives the work that is unfinished, or has failed."""
    futures = [
        _pool.submit((kernel, context), partial(_compile, context, kernels, kernel))
        for kernel in uncompiled(plan, context, kernels)
    ]
    return [future for future in futures if not future.done() or future.exception()]


def wait(timeout: float | None = None) -> bool:
    """Wait until nothing is being compiled in the background. False if `timeout` seconds ran out first."""
    return _pool.wait(timeout)
