"""The compile pool, with the real compiler, in programs that exit and fork."""

import os
import subprocess
import sys

import pytest

START = """
import atexit, os, sys, threading, time
from pathlib import Path
atexit.register(lambda: print("threads", threading.active_count()))  # runs after the pool's own
from solvers.cuda import pool
from solvers.cuda.compiler import KernelCache
from solvers.plan import Kernel

folder = Path(sys.argv[1])
(folder / "empty.cu").write_text('__global__ void empty() { static_assert(NUMBER >= 0, "negative"); }')
kernels, cache = [Kernel.of(folder / "empty.cu", number=number) for number in range(200)], KernelCache(folder)
"""


@pytest.fixture
def printed(tmp_path):
    def run(source):
        command = [sys.executable, "-W", "ignore", "-c", START + source, tmp_path]
        done = subprocess.run(command, capture_output=True, text=True, timeout=200)
        assert (done.returncode, done.stderr) == (0, "")
        assert done.stdout.endswith("threads 1\n"), "a thread lived on while Python finalised"
        return done.stdout.split()[:-2]

    return run


def test_exit_waits_for_no_compiler_and_leaves_none(printed, tmp_path):
    (pid,) = printed("""
pool.start(kernels, cache, "sm_90a")
while not (process := next(iter(pool._pool._compilers))._process):
    time.sleep(0.001)
print(process.pid)
""")
    assert len(list(tmp_path.glob("*.bin"))) < 200
    with pytest.raises(ProcessLookupError):
        os.kill(int(pid), 0)


def test_a_fork_has_a_pool_of_its_own_and_leaves_its_parents_alone(printed):
    assert printed("""
(first,) = pool.start(kernels[:1], cache, "sm_90a")
if pid := os.fork():
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), pool.wait(60), first.exception())
else:
    assert pool.wait(0)
    pool.start(kernels[1:2], cache, "sm_90a")
    sys.exit(5 if pool.wait(60) and cache.contains(kernels[1], "sm_90a") else 1)
""") == ["threads", "1", "5", "True", "None"]


def test_a_failure_is_remembered_and_a_lost_binary_is_built_again(printed):
    assert (
        printed("""
both = [kernels[0], Kernel.of(folder / "empty.cu", number=-1)]
_, bad = pool.start(both, cache, "sm_90a")
pool.wait()
print(pool.start(both, cache, "sm_90a") == [bad], "negative" in str(bad.exception()))
cache.path(kernels[0], "sm_90a").unlink()
pool.start(both, cache, "sm_90a"), pool.wait()
print(cache.contains(kernels[0], "sm_90a"))
""")
        == ["True"] * 3
    )


def test_a_thread_that_outlives_the_main_one_can_still_compile(printed):
    assert printed("""
def late():
    threading.main_thread().join()
    pool.compile_now(kernels[:3], cache, "sm_90a")
    print(pool.wait(), len(cache.entries()))
threading.Thread(target=late).start()
""") == ["True", "3"]
