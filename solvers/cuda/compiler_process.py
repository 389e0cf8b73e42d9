"""NVRTC in a child process. Unlike a thread, it can be killed at exit, runs at a low priority, and leaves
no lock behind in a fork."""

import contextlib
import functools
import signal
from typing import Any

from solvers.child import Child, can_start_children
from solvers.cuda.compiler import CompileError, KernelCache
from solvers.plan import Kernel

COMPILE_TIMEOUT_S = 300


def serve(parent: Any) -> None:
    """Answer requests until the parent goes."""
    cache_at = functools.cache(KernelCache)
    parent.send("ready")
    while True:
        where, kernel, architecture = parent.recv()
        signal.alarm(COMPILE_TIMEOUT_S)  # which ends this process
        try:
            parent.send(cache_at(*where).cubin(kernel, architecture))
        except Exception as error:
            parent.send(str(error))
        signal.alarm(0)


class CompilerProcess:
    """It starts on demand, and again after it has died. One thread uses it, and any may cancel it."""

    def __init__(self) -> None:
        self._process: Any = None
        self._is_cancelled = False

    def _start(self) -> bool:
        """False where Python is embedded or frozen, and `sys.executable` is some other program."""
        self.close()
        if not can_start_children():
            return False
        self._process = Child(__name__, is_background=True)
        return not self._is_cancelled and self._process.connection.recv() == "ready"

    def compile(self, cache: KernelCache, kernel: Kernel, architecture: str) -> None:
        is_running = False
        with contextlib.suppress(OSError, EOFError):  # such as a limit on processes
            is_running = (self._process and self._process.poll() is None) or self._start()
        if self._is_cancelled:
            raise CompileError("the program is exiting")
        if not is_running:
            self.close()
            cache.cubin(kernel, architecture)
            return
        try:
            self._process.connection.send(((cache.folder, cache.limit_bytes), kernel, architecture))
            answer = self._process.connection.recv()
        except (OSError, EOFError):
            answer = f"the compiler died or timed out on {kernel.name}, with status {self._process.end()}"
        if isinstance(answer, str):
            raise CompileError(answer)
        if not cache.contains(kernel, architecture):  # the child could not write it, and warned nobody
            cache.store(cache.path(kernel, architecture), answer)

    def cancel(self) -> None:
        self._is_cancelled = True
        if process := self._process:
            process.kill()

    def close(self) -> None:
        if self._process:
            self._process.end()
        self._process = None
