"""Ctrl-C, or any signal handler that raises, may strike wherever Python runs."""

import _thread
import contextlib
import ctypes
import functools
import itertools
import operator
import signal
import sys

import pytest
import torch

import tuner
from solvers.cuda import native as replay
from tests.tuner.torch.interrupts import interrupted_runs
from tuner.runtime import table
from tuner.torch import native, override, scope

W = torch.ones(2, 2, 1, 1)


@pytest.fixture
def library():
    """Its kernels take CPU tensors, and leave the arithmetic to PyTorch."""
    if not native.linked():
        pytest.skip("needs the C library")
    tuner.torch.enable()
    override._register_for(scope.FORCED)
    yield replay.library()
    tuner.torch.disable()


@contextlib.contextmanager
def traced(trace):
    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(earlier)


def test_a_warm_call_under_options_runs_no_python_whose_interrupt_could_be_lost(library):
    x, entered = torch.ones(1, 2, 4, 4), []
    with tuner.options(workspace_limit=2**20):
        torch.conv2d(x, W)
        with traced(lambda frame, *_: entered.append(frame.f_code.co_filename)):
            torch.conv2d(x, W)
    assert set(entered) <= {contextlib.__file__, __file__}


@pytest.mark.parametrize("job", ["_evict", "_remove"])
def test_c_never_keeps_an_entry_that_python_has_dropped(job, library, monkeypatch):
    monkeypatch.setattr(table, "MAX_ENTRIES", 2)
    linked, insert, remove, widths = {}, library.insert, library.remove, itertools.count(1)

    def insert_and_keep(address):  # so that a failure is no crash
        linked[address] = next(e for e in table.entries.values() if ctypes.addressof(e.data) == address)
        insert(address)

    monkeypatch.setattr(library, "insert", insert_and_keep)
    monkeypatch.setattr(library, "remove", lambda address: (remove(address), linked.pop(address, None)))
    for turn in itertools.count():
        steps = itertools.count()

        def interrupt(frame, *_, steps=steps, turn=turn):
            if frame.f_code is not getattr(table, job).__code__:
                return None
            frame.f_trace_opcodes = True
            if next(steps) == turn:
                raise KeyboardInterrupt
            return interrupt

        for x in [torch.ones(1, 2, 1, next(widths)) for _ in range(2)] * 2:
            torch.conv2d(x, W)
        with contextlib.suppress(KeyboardInterrupt), traced(interrupt):
            torch.conv2d(torch.ones(1, 2, 1, next(widths)), W)
        assert set(linked.values()) <= set(table.entries.values())
        if next(steps) <= turn:
            break
    assert turn > 5


@pytest.mark.parametrize("earlier_calls", [0, 2], ids=["new shape", "warm"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
def test_a_signal_just_before_a_call_raises_what_its_handler_raises(error, earlier_calls, path):
    """No bytecode runs between the signal and the call, as inside a traced model."""

    def handler(*_):
        raise error

    tuner.torch.enable(force=True)
    convolve = functools.partial(torch.conv2d, torch.ones(1, 2, 8, 8), W)
    for _ in range(earlier_calls):
        convolve()
    earlier = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(error):
            list(map(operator.call, [functools.partial(_thread.interrupt_main, signal.SIGUSR1), convolve]))
    finally:
        signal.signal(signal.SIGUSR1, earlier)
    assert (convolve() == 2).all()


class Interrupted(torch.nn.Module):
    def forward(self, x):
        torch.conv2d(x, W)
        raise KeyboardInterrupt


@pytest.mark.parametrize("keeps_traceback", [False, True])
def test_an_interrupted_model_leaves_convtune_off(keeps_traceback, path, served):
    model, kept = tuner.torch.convert(torch.nn.Sequential(Interrupted()), force=True), []
    try:
        model(torch.ones(1, 2, 4, 4))
    except KeyboardInterrupt as error:
        kept += [error] * keeps_traceback
    torch.conv2d(torch.ones(1, 2, 4, 4 + keeps_traceback), W)
    assert served()["ours"] == 1 and scope.level() == scope.OFF


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_wherever_a_converted_model_is_interrupted_it_leaves_convtune_off(fuse):
    def is_place(frame, event):
        return event == "call" and frame.f_globals is vars(scope)

    layers = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.ReLU())
    model, x = tuner.torch.convert(layers, fuse=fuse, force=True), torch.ones(1, 2, 4, 4)
    model(x)
    for chosen in interrupted_runs(lambda: functools.partial(model, x), is_place):
        assert scope.level() == scope.OFF, chosen
    assert chosen > 3
