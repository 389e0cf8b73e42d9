"""NVRTC's targets, and the kernel cache among threads and processes."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from solvers import Kernel, Problem, registry
from solvers.cuda import compiler, locks
from solvers.cuda.compiler import CompileError, KernelCache, compile_kernel, nvrtc_target
from solvers.device import named_device
from solvers.reference import NUMPY_DTYPES

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
FORK = multiprocessing.get_context("fork")
ROUNDING = """
#include "element.cuh"
extern "C" __global__ void rounding(const float* from, Element* to) {
  const int i = blockIdx.x * blockDim.x + threadIdx.x;
  to[i] = narrow<Element>(from[i]);
}
"""


@pytest.fixture
def kernel(tmp_path):
    (tmp_path / "rounding.cu").write_text(ROUNDING)
    return lambda dtype=1: Kernel.of(tmp_path / "rounding.cu", dtype=dtype)


@pytest.fixture
def compiles(tmp_path, monkeypatch):
    """Replaces NVRTC by a slow stand-in, and counts its runs in all processes."""
    tally = tmp_path / "tally"
    tally.touch()

    def stand_in(kernel, architecture):
        with tally.open("a") as file:
            file.write("x")
        time.sleep(0.1)
        return bytes(968), ""

    monkeypatch.setattr(compiler, "compile_kernel", stand_in)
    return lambda: len(tally.read_text())


def in_threads(cache, kernel):
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cache.cubin, [kernel] * 4, ["sm_80"] * 4)) == {bytes(968)}


def test_many_processes_and_threads_compile_a_kernel_once(tmp_path, kernel, compiles):
    cache = KernelCache(tmp_path / "cache")
    processes = [FORK.Process(target=in_threads, args=(cache, kernel())) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert ({process.exitcode for process in processes}, compiles()) == ({0}, 1)
    assert list(cache.folder.iterdir()) == [cache.path(kernel(), "sm_80")]


def test_a_cache_that_cannot_be_written_warns_once_and_compiles_once(tmp_path, kernel, compiles, caplog):
    (tmp_path / "file").touch()
    cache = KernelCache(tmp_path / "file" / "cache")
    for dtype in (1, 2):
        in_threads(cache, kernel(dtype))
    assert (compiles(), len(caplog.messages), cache.entries()) == (2, 1, [])
    assert [cache.contains(kernel(dtype), "sm_80") for dtype in (1, 2, 3)] == [True, True, False]


def hold(path, has_it):
    with locks.exclusive(path):
        has_it.set()
        threading.Event().wait()


@pytest.fixture
def start_holder(tmp_path, monkeypatch):
    """Start a process that takes the lock for good. Its event says when it has it."""
    monkeypatch.setattr(locks, "PATIENCE_S", 600)
    processes = []

    def start():
        has_it = FORK.Event()
        processes.append(FORK.Process(target=hold, args=(tmp_path / "lock", has_it)))
        processes[-1].start()
        return processes[-1], has_it

    yield start
    for process in processes:
        process.kill()


def test_a_killed_process_releases_its_lock(start_holder):
    first, first_has_it = start_holder()
    assert first_has_it.wait(30)
    _, second_has_it = start_holder()
    assert not second_has_it.wait(0.2)
    first.kill()
    assert second_has_it.wait(30)


def test_a_fork_does_not_inherit_a_lock(tmp_path, start_holder):
    with locks.exclusive(tmp_path / "lock"):
        _, child_has_it = start_holder()
        assert not child_has_it.wait(0.2)
    assert child_has_it.wait(30)


def test_a_hung_holder_is_not_waited_for_for_good(start_holder, monkeypatch):
    assert start_holder()[1].wait(30)
    monkeypatch.setattr(locks, "PATIENCE_S", 0.05)
    assert start_holder()[1].wait(30)


def test_a_fork_can_compile_unless_it_was_made_during_a_compile(kernel, monkeypatch):
    def compile_in_fork():
        with FORK.Pool(1) as pool:
            return pool.apply(compile_kernel, (kernel(), "sm_80"))

    def fork_meanwhile(*arguments):
        monkeypatch.undo()
        with pytest.raises(CompileError, match="forked during a compile"):
            compile_in_fork()
        return nvrtc.nvrtcCompileProgram(*arguments)

    monkeypatch.setattr(nvrtc, "nvrtcCompileProgram", fork_meanwhile)
    assert compile_kernel(kernel(), "sm_80") == compile_in_fork()


def test_the_least_recently_used_go_first_and_other_files_stay(tmp_path, kernel, compiles):
    cache = KernelCache(tmp_path, limit_bytes=3500)
    (tmp_path / "weights.bin").write_bytes(bytes(5000))
    for number in range(3):
        cache.cubin(kernel(number), "sm_80")
        os.utime(cache.path(kernel(number), "sm_80"), (number, number))
    for number in (0, 3):
        cache.cubin(kernel(number), "sm_80")
    assert [cache.contains(kernel(number), "sm_80") for number in range(4)] == [True, False, True, True]
    KernelCache(tmp_path, limit_bytes=0).cubin(kernel(4), "sm_80")
    assert [path for *_, path in cache.entries()] == [cache.path(kernel(4), "sm_80")]
    assert (tmp_path / "weights.bin").exists()


def test_a_gpu_newer_than_nvrtc_gets_ptx(kernel):
    newest = max(nvrtc.nvrtcGetSupportedArchs()[1])
    ptx, _ = compile_kernel(kernel(), "sm_990")
    assert f".target sm_{newest}".encode() in ptx and ptx.endswith(b"\0")


def test_a_gpu_older_than_nvrtc_gets_a_plain_message():
    with pytest.raises(CompileError, match="this GPU is sm_35: older GPUs need"):
        nvrtc_target("sm_35")


@pytest.mark.parametrize("kind", ["fwd-bf16", "bwd-weights-fp16"])
def test_direct_compiles_for_a_t4(kind):
    epilogue = "-bias-relu6" if kind.startswith("fwd") else ""
    problem = Problem.parse(f"{kind}-NHWC-n2-c8-k8-g1-i9x9-f3x3-p1x1-s1x1-d1x1{epilogue}")
    solver, device = registry.all_solvers()["direct"], named_device("Tesla T4")
    for each in solver.plan(problem, device, solver.default_config(problem, device)).kernels:
        assert compile_kernel(each, device.architecture)[0].startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize(("number", "dtype"), [(1, "fp16"), (2, "bf16")])
def test_ptx_for_an_older_gpu_loads_and_rounds_as_numpy_does(kernel, monkeypatch, number, dtype):
    import cupy

    monkeypatch.setattr(compiler, "nvrtc_target", lambda architecture: "compute_75")
    lower_halves = np.array([0, 0x1000, 0x7FFF, 0x8000, 0x8001, 0xFFFF], np.uint32)
    values = (np.arange(2**16, dtype=np.uint32)[:, None] << 16 | lower_halves).ravel().view(np.float32)
    source, rounded = cupy.asarray(values), cupy.zeros(values.size, np.uint16)
    module = cupy.cuda.Module()
    module.load(compile_kernel(kernel(number), "sm_76")[0])
    module.get_function("rounding")((values.size // 256,), (256,), (source, rounded))
    with np.errstate(all="ignore"):
        expected = values.astype(NUMPY_DTYPES[dtype]).astype(np.float32)
        np.testing.assert_array_equal(rounded.get().view(NUMPY_DTYPES[dtype]).astype(np.float32), expected)
