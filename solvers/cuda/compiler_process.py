"""NVRTC in a child process. Unlike a thread, it can be killed at exit, runs at a low priority, and leaves
no lock behind in a fork."""

import contextlib
import functools
import os
import pickle
import signal
import subprocess
import sys
from typing import Any

from solvers.answers import skip_to_answers, take_stdout
from solvers.cuda.compiler import CompileError, KernelCache
from solvers.plan import Kernel

COMPILE_TIMEOUT_S = 300
_NICENESS = 10
_START = "import sys; sys.path[:] = sys.argv[1:]; from solvers.cuda.compiler_process import serve; serve()"


def serve() -> None:
    """Answer requests until the parent goes."""
    answers, cache_at = take_stdout(), functools.cache(KernelCache)
    while True:
        where, kernel, architecture = pickle.load(sys.stdin.buffer)
        signal.alarm(COMPILE_TIMEOUT_S)  # which ends this process
        try:
            pickle.dump(cache_at(*where).cubin(kernel, architecture), answers)
        except Exception as error:
            pickle.dump(str(error), answers)
        signal.alarm(0)
        answers.flush()


class CompilerProcess:
    """It starts on demand, and again after it has died. One thread uses it, and any may cancel it."""

    def __init__(self) -> None:
        self._process: Any = None
        self._is_cancelled = False

    def _start(self) -> bool:
        """False where Python is embedded or frozen, and `sys.executable` is some other program."""
        self.close()
        if getattr(sys, "frozen", False):
            return False
        self._process = subprocess.Popen(
            [sys.executable or "", "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            bufsize=0,  # so that a fork holds nothing that it could flush
            process_group=0,  # Ctrl-C is the program's to handle
        )
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, os.nice(0) + _NICENESS)
        self._answers = open(self._process.stdout.fileno(), "rb", closefd=False)  # noqa: SIM115
        return not self._is_cancelled and skip_to_answers(self._answers)

    def compile(self, cache: KernelCache, kernel: Kernel, architecture: str) -> None:
        is_running = False
        with contextlib.suppress(OSError):  # such as a limit on processes
            is_running = (self._process and self._process.poll() is None) or self._start()
        if self._is_cancelled:
            raise CompileError("the program is exiting")
        if not is_running:
            self.close()
            cache.cubin(kernel, architecture)
            return
        try:
            self._process.stdin.write(pickle.dumps(((cache.folder, cache.limit_bytes), kernel, architecture)))
            answer = pickle.load(self._answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self._process.kill()
            answer = f"the compiler died or timed out on {kernel.name}, with status {self._process.wait()}"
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
            with self._process:
                self._process.kill()
        self._process = None
