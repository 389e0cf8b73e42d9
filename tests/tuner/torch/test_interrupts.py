"""Ctrl-C, or any signal handler that raises, may strike wherever Python runs."""

import contextlib
import ctypes
import itertools
import sys

import pytest
import torch

import tuner
from solvers.cuda import native as replay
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
