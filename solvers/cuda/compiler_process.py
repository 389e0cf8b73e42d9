"""NVRTC in a child process. Unlike a thread, it can be killed at exit, runs at a low priority, and leaves
no lock behind in a fork."""

import contextlib
import functools
import os
import pickle
import subprocess
import sys

from solvers.answers import skip_to_answers, take_stdout
from solvers.cuda.compiler import CompileError, KernelCache
from solvers.plan import Kernel

_NICENESS = 10
_START = "import sys; sys.path[:] = sys.argv[1:]; from solvers.cuda.compiler_process import serve; serve()"


def serve() -> None:
    """Answer requests until the parent goes."""
    answers, cache_at = take_stdout(), functools.cache(KernelCache)
    while True:
        where, kernel, architecture = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump(cache_at(*where).cubin(kernel, architecture), answers)
        except Exception as error:
            pickle.dump(str(error), answers)
        answers.flush()


class CompilerProcess:
    """Raises OSError if it cannot start, as where Python is embedded in another program."""

    def __init__(self) -> None:
        if getattr(sys, "frozen", False):
            raise OSError("in a frozen program, sys.executable would start that program again")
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
        self._answers = open(self._process.stdout.fileno(), "rb", closefd=False)  # type: ignore[union-attr]  # noqa: SIM115

    def await_start(self) -> None:
        if not skip_to_answers(self._answers):
            self.close()
            raise OSError(f"{sys.executable} cannot run convtune's compiler")

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def cubin(self, kernels: KernelCache, kernel: Kernel, architecture: str) -> bytes:
        assert self._process.stdin
        try:
            self._process.stdin.write(
                pickle.dumps(((kernels.folder, kernels.limit_bytes), kernel, architecture))
            )
            answer = pickle.load(self._answers)
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            answer = f"the compiler died on {kernel.name}, with status {self._process.wait()}"
        if isinstance(answer, str):
            raise CompileError(answer)
        # If the child could not write the cache, nobody heard it say so.
        if not kernels.contains(kernel, architecture):
            kernels.store(kernels.path(kernel, architecture), answer)
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with self._process:
            self.kill()
