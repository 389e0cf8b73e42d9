"""Compiles kernels on spare cores while the GPU works."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from solvers.cuda.compiler import CompileError, KernelCache
from solvers.plan import Kernel

COMPILE_TIMEOUT_S = 300.0
_MAX_THREADS = 32


class BackgroundCompiler(KernelCache):
    """It keeps what it built, so a folder that cannot be written does not mean compiling twice."""

    def __init__(self, folder: Path, workers_on_machine: int) -> None:
        super().__init__(folder)
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self.threads = max(1, min(_MAX_THREADS, cores // workers_on_machine - 1))
        self._pool = ThreadPoolExecutor(self.threads)
        self._builds: dict[Kernel, Future[bytes] | None] = {}  # None: it was on disk
        self._unfinished: set[Future[bytes]] = set()

    def contains(self, kernel: Kernel, architecture: str) -> bool:
        """Whether it is built, or on its way."""
        if kernel not in self._builds and super().contains(kernel, architecture):
            self._builds[kernel] = None
        return kernel in self._builds

    def request(self, kernel: Kernel, architecture: str) -> Future[bytes] | None:
        """Start building a kernel if need be. Gives the build while it is unfinished."""
        if not self.contains(kernel, architecture):
            self._builds[kernel] = submitted = self._pool.submit(super().cubin, kernel, architecture)
            self._unfinished.add(submitted)
            submitted.add_done_callback(self._unfinished.discard)
        build = self._builds[kernel]
        return build if build and not build.done() else None

    def cubin(self, kernel: Kernel, architecture: str) -> bytes:
        build = self._builds.get(kernel)
        return build.result() if build else super().cubin(kernel, architecture)

    @property
    def backlog(self) -> int:
        return len(self._unfinished)

    def abandon_running(self) -> None:
        """Count the builds in progress as failed, and forget those that queue behind them."""
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._pool = ThreadPoolExecutor(self.threads)
        self._unfinished.clear()
        for kernel, build in list(self._builds.items()):
            if build and build.cancelled():
                del self._builds[kernel]
            elif build and not build.done():
                failed: Future[bytes] = Future()
                failed.set_exception(
                    CompileError(f"{kernel.name} did not compile in {COMPILE_TIMEOUT_S:g} s")
                )
                self._builds[kernel] = failed
