"""NVRTC in a child process. Unlike a thread, it can be killed at exit, runs at a low priority, and leaves
no lock behind in a fork."""

import contextlib
import os
import pickle
import subprocess
import sys

from solvers.cuda.compiler import CompileError, KernelCache
from solvers.plan import Kernel

_NICENESS = 10
_START = "import sys; sys.path[:] = sys.argv[1:]; from solvers.cuda.compiler_process import serve; serve()"


def serve() -> None:
    """Answer requests until the parent goes."""
    requests, answers = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # nothing that a library prints may get among the answers
    caches: dict[object, KernelCache] = {}
    answer: bytes | str = b""  # the first says that it is ready
    while True:
        pickle.dump(answer, answers)
        answers.flush()
        where, kernel, architecture = pickle.load(requests)
        try:
            answer = caches.setdefault(where, KernelCache(*where)).cubin(kernel, architecture)
        except Exception as error:
            answer = str(error)


class CompilerProcess:
    """Raises OSError if it cannot start, as where Python is embedded in another program."""

    def __init__(self) -> None:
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
        try:
            pickle.load(self._answers)
        except (EOFError, pickle.UnpicklingError):
            raise OSError(f"{sys.executable} cannot run convtune's compiler") from None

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
        return answer

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        with self._process:
            self.kill()
