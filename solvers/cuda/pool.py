"""Compiles kernels into the cache on spare cores. Each of a few threads feeds one compiler process.

Nothing here touches a GPU. Loading a kernel waits for running ones, and holds up every other stream
meanwhile, so it is left to the thread that launches it.
"""

import atexit
import contextlib
import os
import random
import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

from solvers.cuda.compiler import KernelCache
from solvers.cuda.compiler_process import CompilerProcess
from solvers.plan import Kernel

MAX_COMPILERS_BESIDE_A_PROGRAM = 12
IDLE_S = 5.0  # then a compiler ends, and gives its memory back


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # past a container's quota, the program is throttled too
        quota_us, period_us = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, quota_us // period_us)
    return cores


class _Pool:
    def __init__(self) -> None:
        ranks_text = os.environ.get("LOCAL_WORLD_SIZE", "")  # as torchrun sets it
        self._ranks = max(1, int(ranks_text)) if ranks_text.isdecimal() else 1
        self.size = max(1, min(MAX_COMPILERS_BESIDE_A_PROGRAM, (usable_cores() - 1) // self._ranks))
        self.backlog = 0  # builds that are queued or running
        self._random = random.Random()
        self._changed = threading.Condition()
        self._queue: list[tuple[KernelCache, Kernel, str]] = []
        self._builds: dict[Path, Future[None]] = {}  # one that failed stays, so that it is not tried again
        self._compilers: dict[CompilerProcess, threading.Thread] = {}
        self._is_stopped = False

    def submit(self, cache: KernelCache, kernel: Kernel, architecture: str) -> Future[None]:
        with self._changed:
            if (path := cache.path(kernel, architecture)) not in self._builds:
                self._builds[path] = Future()
                self._queue.append((cache, kernel, architecture))
                self.backlog += 1
                self._changed.notify_all()
                if len(self._compilers) < min(self.backlog, self.size) and not self._is_stopped:
                    self._add_compiler()
            return self._builds[path]

    def _add_compiler(self) -> None:
        compiler = CompilerProcess()
        thread = threading.Thread(target=self._feed, args=[compiler], name="convtune-compile", daemon=True)
        with contextlib.suppress(RuntimeError):  # no thread can start once the main one has ended
            thread.start()
            self._compilers[compiler] = thread

    def _next(self, compiler: CompilerProcess) -> tuple[KernelCache, Kernel, str] | None:
        with self._changed:
            if self._changed.wait_for(lambda: self._queue or self._is_stopped, IDLE_S) and self._queue:
                # Ranks want the same kernels at the same time. In different orders, they share the work.
                return self._queue.pop(self._random.randrange(len(self._queue)) if self._ranks > 1 else 0)
            compiler.close()
            del self._compilers[compiler]
            self._changed.notify_all()
            return None

    def _feed(self, compiler: CompilerProcess) -> None:
        while request := self._next(compiler):
            cache, kernel, architecture = request
            path = cache.path(kernel, architecture)
            try:
                compiler.compile(cache, kernel, architecture)
            except Exception as error:
                if not self._is_stopped:
                    self._builds[path].set_exception(error)
            else:
                with self._changed:
                    build = self._builds.pop(path)
                build.set_result(None)
            with self._changed:
                self.backlog -= 1
                self._changed.notify_all()

    def wait(self, timeout_s: float | None) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self.backlog and self._compilers), timeout_s)

    def stop(self) -> None:
        """Python ends a thread that outlives it with pthread_exit, and inside C++ that aborts the process."""
        with self._changed:
            self._is_stopped, running = True, dict(self._compilers)
            self._queue.clear()
            self._changed.notify_all()
        for compiler in running:
            compiler.cancel()
        for thread in running.values():
            thread.join()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]  # the parent keeps its compilers
atexit.register(_pool.stop)


def resize(compilers: int) -> None:
    """For a process whose whole job is to tune or to compile."""
    _pool.size = max(1, compilers)


def backlog_per_compiler() -> float:
    return _pool.backlog / _pool.size


def start(kernels: Iterable[Kernel], cache: KernelCache, architecture: str) -> list[Future[None]]:
    """A build for each kernel that the cache lacks. It may be an earlier one, unfinished or failed."""
    missing = (kernel for kernel in dict.fromkeys(kernels) if not cache.contains(kernel, architecture))
    return [_pool.submit(cache, kernel, architecture) for kernel in missing]


def is_started(kernel: Kernel, cache: KernelCache, architecture: str) -> bool:
    """Whether `start` would add no work."""
    return cache.path(kernel, architecture) in _pool._builds or cache.contains(kernel, architecture)


def compile_now(kernels: Sequence[Kernel], cache: KernelCache, architecture: str) -> None:
    """The caller compiles too, so it never waits behind the pool's queue. No kernel is compiled twice."""
    start(kernels[1:], cache, architecture)
    for kernel in kernels:
        cache.cubin(kernel, architecture)


def wait(timeout: float | None = None) -> bool:
    """Wait until nothing is being compiled in the background. False if `timeout` seconds ran out first."""
    return _pool.wait(timeout)
