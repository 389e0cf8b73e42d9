"""Compiling beside the program, with the real compiler. CPU tensors stand in for an H100's."""

import ctypes
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import tuner
from solvers.cpu.im2col import Im2colGemm
from solvers.cuda import compiler_process, pool
from solvers.cuda.compiler import CompileError
from solvers.device import CPU
from tests.solvers.cuda.recording import H100, RecordingContext, build_recorder
from tuner.runtime import call, table
from tuner.select import decide, misses, stored
from tuner.torch import override, scope


@pytest.fixture(scope="module")
def recorder(tmp_path_factory):
    return ctypes.CDLL(build_recorder(tmp_path_factory.mktemp("recorder")))


@pytest.fixture
def gpu(path, recorder, monkeypatch, tmp_path):
    """Compiles start once `gpu.go` is set. What is bound for the H100 is computed by a CPU solver."""
    context, load, cubin = RecordingContext(recorder), call.load, compiler_process.CompilerProcess.compile
    gpu = SimpleNamespace(context=context, go=threading.Event(), compiled=[])

    def load_and_compute(site, plan, now):
        for kernel in plan.kernels:
            context.function(kernel, now.kernels)
        solver = Im2colGemm()
        return load(site, solver.plan(site.problem, CPU, solver.default_config(site.problem, CPU)), now)

    def held_back(process, kernels, kernel, architecture):
        assert gpu.go.wait(60)
        gpu.compiled.append(kernel)
        return cubin(process, kernels, kernel, architecture)

    monkeypatch.setattr(call, "CPU", H100)
    monkeypatch.setattr(call, "context_at", lambda ordinal: context)
    monkeypatch.setattr(call, "load", load_and_compute)
    monkeypatch.setattr(compiler_process.CompilerProcess, "compile", held_back)
    tuner.configure(cache_dir=tmp_path / "empty", only_solver="depthwise")
    tuner.torch.enable()
    override._register_for(scope.FORCED)
    yield gpu
    gpu.go.set()
    assert tuner.wait(60)


def convolve(width=16):
    y = F.conv2d(torch.ones(2, 8, 16, width), torch.ones(8, 1, 3, 3), groups=8)
    assert (y == 9).all()


def test_pytorch_serves_until_the_kernel_is_loaded(gpu, served):
    convolve(), convolve()
    assert served() == {"pytorch": 2} and not tuner.wait(0.01) and not gpu.context.functions
    gpu.go.set()
    assert tuner.wait() and gpu.compiled and not gpu.context.functions  # only a caller's thread loads
    convolve(), convolve()
    assert list(gpu.context.functions) == gpu.compiled
    assert served()["pytorch"] == 2 == served()["depthwise"]


@pytest.mark.parametrize("reason", ["force", "determinism", "function"])
def test_some_calls_wait(reason, gpu, served):
    tuner.torch.enable(force=reason == "force")
    override._register_for(scope.FORCED)
    with torch.backends.cudnn.flags(enabled=True, deterministic=reason == "determinism"):
        if reason == "function":
            tuner.conv_forward(torch.ones(2, 8, 16, 16), torch.ones(8, 1, 3, 3), groups=8)
        else:
            convolve()
    assert served()["depthwise"] == 1 and gpu.context.functions and tuner.wait(0)


def start_capture(gpu, monkeypatch):
    def capturing(stream, status):
        ctypes.c_int.from_address(status).value = 1
        return 0

    gpu.context.driver.is_capturing = type(gpu.context.driver.is_capturing)(capturing)
    monkeypatch.setattr(call.Call, "is_capturing", lambda site: True)


def test_a_capture_waits_even_after_a_call_that_did_not(gpu, served, monkeypatch):
    convolve(), convolve()
    start_capture(gpu, monkeypatch)
    convolve()
    assert served()["pytorch"] == 2 and served()["depthwise"] == 1


def test_new_sizes_reuse_kernels_until_one_keeps_coming_back(gpu, served, monkeypatch):
    gpu.go.set()
    for width in (16, 17):
        convolve(width), tuner.wait()
    compiled, chosen, choose = len(gpu.compiled), [], stored.predict
    monkeypatch.setattr(stored, "predict", lambda *place: chosen.append(1) or choose(*place))
    for width in range(18, 31):
        convolve(width)
    assert served()["depthwise"] >= 13 and len(gpu.compiled) == compiled and not chosen
    for _ in range(2 * decide.HOT_CALLS):
        convolve(23)
    assert len(chosen) in (1, 2) and served()["pytorch"] <= 2


def test_sizes_that_are_seen_once_are_soon_forgotten_and_one_that_returns_stays(gpu, monkeypatch):
    gpu.go.set()
    convolve(32), tuner.wait(), convolve(33), tuner.wait()
    monkeypatch.setattr(table, "MAX_ON_PROBATION", 2)
    for width in (34, 35, 36, 37, 34, 38, 39, 40):
        convolve(width)
    assert {entry.bindings[0].call.problem.input[2] for entry in table.entries.values()} - {32, 33} == {
        34,
        39,
        40,
    }


def test_of_many_sizes_only_those_that_keep_coming_back_are_noted(gpu, monkeypatch, user_db):
    gpu.go.set()
    convolve(32), tuner.wait(), convolve(33), tuner.wait()
    monkeypatch.setattr(misses, "MAX_PASSING", 0)
    for width in (34, 35, *[36] * 2 * decide.HOT_CALLS):
        convolve(width)
    (noted,) = misses.read(user_db).values()
    assert {problem.input[2] for problem in noted} - {32, 33} == {36}


SERVE_NOTHING = "import sys, multiprocessing.connection as c; c.Connection(int(sys.argv[2])).send('ready')"


@pytest.mark.parametrize("failure", ["refuses", "dies"])
def test_a_compiler_that_fails_leaves_the_layer_with_pytorch(failure, gpu, served, monkeypatch, caplog):
    cubin = compiler_process.CompilerProcess.compile

    def failing(process, *arguments):
        if failure == "refuses":
            raise CompileError("out of registers")
        monkeypatch.setattr("solvers.child._START", SERVE_NOTHING)
        process.close()
        return cubin(process, *arguments)

    monkeypatch.setattr(compiler_process.CompilerProcess, "compile", failing)
    gpu.go.set()
    for _ in range(3):
        convolve()
        assert tuner.wait()
    (warning,) = [each for each in caplog.messages if "cannot be loaded" in each]
    assert served() == {"pytorch": 3} and ("registers" if failure == "refuses" else "died") in warning


@pytest.mark.parametrize(("name", "value"), [("executable", "/bin/false"), ("frozen", True)])
def test_where_no_process_can_start_a_thread_compiles(name, value, gpu, served, monkeypatch):
    monkeypatch.setattr(pool, "_pool", pool._Pool())
    monkeypatch.setattr(sys, name, value, raising=False)
    gpu.go.set()
    convolve(), tuner.wait(), convolve()
    assert served()["depthwise"] == 1 and gpu.compiled


def test_what_a_compiler_prints_as_it_starts_is_no_answer(gpu, served, monkeypatch, noisy_start):
    monkeypatch.setattr(pool, "_pool", pool._Pool())
    gpu.go.set()
    convolve()
    assert tuner.wait(60)
    convolve()
    assert served()["depthwise"] == 1 and gpu.compiled


def test_a_cache_that_cannot_be_written_costs_one_warning(gpu, served, caplog, tmp_path):
    (tmp_path / "file").touch()
    tuner.configure(cache_dir=tmp_path / "file" / "kernels")
    gpu.go.set()
    convolve(), tuner.wait(), convolve()
    assert served()["depthwise"] == 1 == sum("cannot write the kernel cache" in m for m in caplog.messages)
