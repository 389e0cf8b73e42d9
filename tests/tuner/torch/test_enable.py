"""`enable` reaches every convolution, through the C library and without it. `force` brings in the CPU."""

import contextlib
import gc
import itertools
import os
import subprocess
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import tuner
from solvers.cpu.im2col import Im2colGemm
from solvers.cuda.driver import CudaError
from solvers.plan import HostCall, Plan
from tuner.runtime import call, dispatch, table
from tuner.runtime.libraries import library_of
from tuner.torch import disable, enable, override

pytestmark = pytest.mark.usefixtures("path")
CLOSE = dict(rtol=1e-4, atol=1e-4)


def operands(requires_grad=False):
    return [torch.randn(shape, requires_grad=requires_grad) for shape in [(2, 4, 6, 6), (4, 4, 3, 3), (4,)]]


def step(function, tensors):
    y = function(*tensors)
    return y, *torch.autograd.grad(y.sin().sum(), tensors)


def functional(x, w, bias):
    return F.conv2d(x, w, bias, padding=1)


def transposed(x, w, bias):
    return F.conv_transpose2d(x, w, bias, stride=2, output_padding=1)


def needs_torchscript():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no TorchScript")


def scripted():
    needs_torchscript()
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.script(functional)


def traced():
    needs_torchscript()
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.trace(functional, operands(), check_trace=False)


CALLERS = {
    "functional": lambda: functional,
    "transposed": lambda: transposed,
    "scripted": scripted,
    "traced": traced,
    "compiled": lambda: torch.compile(functional, backend="aot_eager", fullgraph=True),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_every_caller_is_reached_until_disable(caller, served):
    function, tensors = CALLERS[caller](), operands(requires_grad=True)
    expected = step(function, tensors)
    enable(force=True), enable(force=True)
    for _ in range(3):
        torch.testing.assert_close(step(function, tensors), expected, **CLOSE)
    disable(), disable()
    step(function, tensors)
    assert served()["ours"] == 9


def test_a_trace_that_is_made_while_enabled_holds_the_convolution():
    enable(force=True)
    functional(*operands())
    function, tensors = traced(), operands()
    disable()
    torch.testing.assert_close(function(*tensors), functional(*tensors), **CLOSE)


def test_a_warm_call_does_not_visit_python(path, monkeypatch):
    tensors, visits, serve = operands(requires_grad=True), [], dispatch.serve
    monkeypatch.setattr(dispatch, "serve", lambda *arguments: visits.append(1) or serve(*arguments))
    for _ in range(4):
        enable(force=True)
        step(functional, tensors), tuner.conv_forward(*(each.detach() for each in tensors[:2]))
        disable()
    assert len(visits) == (3 if path == "c" else 12)


def test_without_force_the_cpu_is_left_alone(served):
    enable()
    step(functional, operands(requires_grad=True))
    assert not served()["ours"]


def test_pytorchs_switches_hold(looked_up, served, monkeypatch):
    enable(force=True)
    tensors = operands(requires_grad=True)
    with torch.backends.cudnn.flags(enabled=False):
        step(functional, tensors), step(functional, tensors)
    assert served() == {"pytorch": 6}
    for tf32, deterministic, suffix in [(True, False, "-tf32"), (False, True, "-deterministic")]:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=tf32, deterministic=deterministic):
            step(functional, tensors)
        assert sum(key.endswith(suffix) for key in looked_up()) == 3
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
        step(transposed, tensors)
    assert len(looked_up()) == 9 and sum("tf32" in key for key in looked_up()) == 3


def test_options_hold_in_their_context_and_its_backward_pass(served):
    enable(force=True)
    x, w, bias = operands(requires_grad=True)
    with tuner.options(only_solver="direct"):
        y = functional(x, w, bias)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(functional, x.clone(), w, bias).result()
    thread = threading.Thread(target=y.sum().backward)
    thread.start(), thread.join()
    functional(x, w, bias).sum().backward()
    assert served() == {"direct": 3, "im2col-gemm": 4, "ours": 7}


def test_a_second_call_does_not_take_force_back(served):
    enable(force=True), enable()
    functional(*operands())
    assert served()["ours"] == 1


def test_errors_keep_their_type_and_message(capfd):
    x, w, _ = operands()
    with pytest.raises(RuntimeError) as expected:
        F.conv2d(x[:, :3], w)
    enable(force=True)
    for _ in range(2):
        with pytest.raises(RuntimeError) as found:
            F.conv2d(x[:, :3], w)
        assert str(found.value) == str(expected.value)
        with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError):
            F.conv2d(x, w)
    assert not capfd.readouterr().err


def plant_failure(error, direction, monkeypatch):
    """`im2col-gemm` then fails while the list that this returns is not empty."""
    failing, plan = [], Im2colGemm.plan

    def check(arrays):
        if failing:
            raise error("as it was")

    def plan_with_check(self, problem, device, config):
        steps = (HostCall(check),) * (problem.direction == direction)
        return Plan((*steps, *(made := plan(self, problem, device, config)).steps), made.workspace_bytes)

    monkeypatch.setattr(Im2colGemm, "plan", plan_with_check)
    return failing


@pytest.mark.parametrize("direction", ["fwd", "bwd-weights"])
def test_a_first_launch_that_fails_leaves_the_layer_with_pytorch(direction, monkeypatch, served, caplog):
    plant_failure(CudaError, direction, monkeypatch).append(1)
    tensors = operands(requires_grad=True)
    expected = step(functional, tensors)
    enable(force=True)
    with tuner.options(only_solver="im2col-gemm"):
        for _ in range(2):
            torch.testing.assert_close(step(functional, tensors), expected, **CLOSE)
        x, w, _ = (each.detach() for each in tensors)
        with pytest.raises(CudaError):  # these have nothing to fall back on
            tuner.conv_forward(x, w), tuner.conv_backward_weights(x, F.conv2d(x, w), w.shape)
    assert served()["pytorch"] >= 2 and sum("cannot be launched" in each for each in caplog.messages) == 1


@pytest.mark.parametrize("error", [FloatingPointError, KeyboardInterrupt])
@pytest.mark.parametrize("direction", ["fwd", "bwd-weights"])
def test_a_warm_call_raises_what_its_solver_raised(error, direction, monkeypatch):
    failing = plant_failure(error, direction, monkeypatch)
    enable(force=True)
    tensors = operands(requires_grad=True)
    with tuner.options(only_solver="im2col-gemm"):
        expected = step(functional, tensors)
        failing.append(1)
        with pytest.raises(error, match="as it was"):
            step(functional, tensors)
        failing.clear()
        torch.testing.assert_close(step(functional, tensors), expected, **CLOSE)


def test_out_of_memory_keeps_its_type_and_frees_the_operands(monkeypatch):
    def exhausted(*arguments):
        raise torch.OutOfMemoryError("no room")

    enable(force=True)
    functional(*operands())  # the missing database's log record holds a traceback
    monkeypatch.setattr(call.BoundCall, "__call__", exhausted)
    x, w, _ = operands()
    held = weakref.ref(x)
    gc.disable()
    try:
        try:
            F.conv2d(x, w)
        except torch.OutOfMemoryError as error:
            assert str(error) == "no room"
        del x
        assert held() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(("only_solver", "solver"), [(None, "direct"), ("im2col-gemm", "pytorch")])
def test_a_workspace_that_does_not_fit_gives_way(only_solver, solver, monkeypatch, served):
    allocator, plan, refusals = call.Call.allocator, Im2colGemm.plan, []

    def refuse():
        refusals.append(1)
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(Im2colGemm, "plan", lambda *place: Plan(plan(*place).steps, 2**20))
    monkeypatch.setattr(
        call.Call, "allocator", lambda owner, array: refuse if "uint8" in array else allocator(owner, array)
    )
    x, w, bias = operands()
    expected = functional(x, w, bias)
    enable(force=True)
    with tuner.options(only_solver=only_solver):
        for _ in range(3):
            torch.testing.assert_close(functional(x, w, bias), expected, **CLOSE)
        assert len(refusals) == 1 and served()[solver] == 3
        with pytest.raises(torch.OutOfMemoryError) if only_solver else contextlib.nullcontext():
            torch.testing.assert_close(tuner.conv_forward(x, w, bias=bias, padding=1), expected, **CLOSE)


def shifted(tensor):
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def restrided(tensor):
    return torch.stack([tensor, tensor], -1)[..., 0]


def switched(**flags):
    return lambda call: call.update(flags=flags)


def changed(name, change):
    return lambda call: call.update({name: change(call[name])})


FIELDS = {
    **{f"{name} alignment": changed(name, shifted) for name in ("x", "w", "bias", "dy")},
    **{f"{name} strides": changed(name, restrided) for name in ("x", "w", "bias", "dy")},
    "sizes": lambda call: call.update(x=call["x"][:1], dy=call["dy"][:1]),
    "dtype": lambda call: call.update({name: call[name].bfloat16() for name in ("x", "w", "bias", "dy")}),
    "no bias": changed("bias", lambda _: None),
    # A 1x1 image and filter, so that each of these changes nothing else.
    "stride": changed("stride", lambda _: [3, 2]),
    "dilation": changed("dilation", lambda _: [1, 2]),
    "padding": changed("padding", lambda _: [0]),
    "output padding": changed("output_padding", lambda _: [0]),
    "transposed": changed("transposed", lambda _: True),
    "mask": changed("mask", lambda _: [True, False, False]),
    "cudnn": switched(enabled=False),
    "tf32": switched(allow_tf32=False),
    "deterministic": switched(deterministic=True),
    "deterministic algorithms": changed("algorithms", lambda _: True),
    "options": changed("options", lambda _: {"workspace_limit": 2**30}),
}


@pytest.mark.parametrize("field", FIELDS)
def test_each_field_is_in_the_key(field):
    """Two calls that differ in one field must not share an entry, even where the CPU would not mind."""
    call = dict(x=torch.randn(2, 4, 1, 1), w=torch.randn(4, 4, 1, 1), bias=torch.randn(4))
    call |= dict(dy=torch.randn(2, 4, 1, 1), stride=[2, 2], padding=[0, 0], dilation=[1, 1], transposed=False)
    call |= dict(output_padding=[0, 0], mask=[True, True, False], flags={}, algorithms=False, options={})

    def new_entries(x, w, bias, dy, mask, flags, algorithms, options, **geometry):
        sizes = geometry["stride"], geometry["dilation"]
        counts = [len(table.entries)]
        torch.use_deterministic_algorithms(algorithms)
        with torch.backends.cudnn.flags(**dict(enabled=True) | flags), tuner.options(**options):
            for run in (
                lambda: torch.convolution(x, w, bias, *geometry.values(), 1),
                lambda: torch.ops.aten.convolution_backward(dy, x, w, None, *geometry.values(), 1, mask),
                lambda: tuner.conv_forward(x, w, bias=bias, residual=dy, stride=sizes[0], dilation=sizes[1]),
            ):
                run()
                counts.append(len(table.entries))
        torch.use_deterministic_algorithms(False)
        return [after - before for before, after in itertools.pairwise(counts)]

    enable(force=True)
    assert new_entries(**call) == [1, 1, 1] and new_entries(**call) == [0, 0, 0]
    FIELDS[field](call)
    forward, backward, direct = new_entries(**call)
    assert forward or field.startswith(("dy", "mask"))
    assert backward or "bias" in field
    assert direct or not field.startswith(("x", "w", "bias", "dy", "si", "dt", "no", "st", "di", "op"))


def test_a_traces_own_switches_and_the_lists_lengths_are_in_the_key():
    enable(force=True)
    x, w, _ = operands()
    for switches in itertools.product((False, True), repeat=3):
        torch._convolution(x, w, None, [1], [0], [1], False, [0], 1, False, *switches)
    assert len(table.entries) == 8
    assert [F.conv2d(x, w, None, *sizes).shape[2] for sizes in [((1, 1), (0,)), ((1,), (1, 0))]] == [4, 6]


def test_the_device_is_in_the_key():
    """The C library's start-up check compares its own key's words."""
    signature = library_of(torch.Tensor).signature
    assert signature([torch.empty(0)]) != signature([torch.empty(0, device="meta")])


def test_groups_are_in_the_key():
    enable(force=True)
    x, w = torch.randn(1, 4, 3, 3), torch.randn(4, 2, 1, 1)
    assert [F.conv_transpose2d(x, w, groups=groups).shape[1] for groups in (1, 2, 1)] == [2, 4, 2]


def test_threads_share_a_table_that_keeps_evicting(monkeypatch, served):
    monkeypatch.setattr(table, "MAX_ENTRIES", 3)
    enable(force=True)

    def total(index):
        return F.conv1d(torch.full((1, 1, 1 + index % 7), float(index)), torch.ones(1, 1, 1)).sum().item()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(total, range(200))) == [index * (1 + index % 7) for index in range(200)]
    assert len(table.entries) == 3 and served()["ours"] == 200


def test_a_shape_in_use_outlives_shapes_that_are_seen_once(monkeypatch):
    monkeypatch.setattr(table, "MAX_ENTRIES", 4)
    enable(force=True)
    F.conv1d(hot := torch.ones(1, 1, 99), w := torch.ones(1, 1, 1))
    (entry,) = table.entries.values()
    for length in range(1, 20):
        F.conv1d(hot, w), F.conv1d(torch.ones(1, 1, length), w)
    assert entry in table.entries.values()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_goes_on():
    enable(force=True)
    x, w = torch.ones(1, 1, 3), torch.ones(1, 1, 2)
    F.conv1d(x, w)
    if not (pid := os.fork()):
        os._exit(int(F.conv1d(x, w).sum() + F.conv1d(x[..., :2], w).sum()))
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 6


def test_a_profile_names_the_solver():
    enable(force=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for _ in range(3):
            functional(*operands())
    assert sum(event.name == "convtune::im2col-gemm" for event in profile.events()) == 3


def test_empty_batches_lazy_negation_and_subclasses():
    class Marked(torch.Tensor):
        pass

    x, w, bias = operands(requires_grad=True)
    cases = [x[:0], torch._neg_view(x), x.as_subclass(Marked)]
    expected = [step(lambda w, bias, x=x: functional(x, w, bias), [w, bias]) for x in cases]
    enable(force=True)
    for _ in range(2):
        found = [step(lambda w, bias, x=x: functional(x, w, bias), [w, bias]) for x in cases]
        torch.testing.assert_close(found, expected, **CLOSE)
        assert type(found[2][0]) is Marked


@pytest.mark.parametrize(
    ("convolve", "x_shape", "w_shape", "is_exact"),
    [
        (partial(F.conv2d, groups=4), (2, 4, 6, 6), (8, 1, 3, 3), True),
        (F.conv1d, (2, 1, 40), (6, 1, 8), True),
        (F.conv_transpose1d, (2, 6, 9), (6, 1, 8), True),
        (F.conv_transpose1d, (2, 1, 9), (1, 6, 8), True),
        (F.conv1d, (2, 2, 40), (6, 2, 8), False),
    ],
)
def test_one_channel_to_a_group_stays_exact(convolve, x_shape, w_shape, is_exact, looked_up):
    enable(force=True)
    step(convolve, [torch.randn(shape, requires_grad=True) for shape in (x_shape, w_shape)])
    assert [key.endswith("-tf32") for key in looked_up()] == [not is_exact] * 3


def test_lazy_clones_stay_lazy_unless_they_are_written():
    enable(force=True)
    x, w, _ = operands()
    source = torch.zeros(2, 4, 4, 4)
    for _ in range(2):
        F.conv2d(twin := x._lazy_clone(), w), tuner.conv_forward(twin, w, out=source._lazy_clone())
        assert torch._C._is_cow_tensor(twin) and not source.any()


def test_the_functions_refuse_to_lose_a_gradient():
    x, w, _ = operands(requires_grad=True)
    y = tuner.conv_forward(x.detach(), w)
    torch.testing.assert_close(y, F.conv2d(x, w), **CLOSE)
    for lose in [
        (y.sum() + w.sum()).backward,
        tuner.conv_backward_data(y.detach(), w, x.shape).sum().backward,
        lambda: tuner.conv_forward(x, w, out=torch.empty_like(y)),
    ]:
        with pytest.raises(RuntimeError, match="no gradient"):
            lose()
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no gradient"):
        tuner.conv_forward(forward_ad.make_dual(x.detach(), x.detach()), w.detach())


def test_a_rocm_build_is_declined_with_one_message(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    enable(), tuner.torch.convert(nn.Conv2d(1, 1, 1))
    assert sum("ROCm" in message for message in caplog.messages) == 1


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("is_first", [False, True], ids=["theirs after ours", "theirs before ours"])
def test_another_library_can_share_an_operator(is_first, served):
    x, w, _ = operands()
    while override._undo.get("CPU"):  # an earlier test's converted model may still be alive
        override._undo["CPU"].popitem()[1]()
    if not is_first:
        enable(force=True)
    keys, seen = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), []
    below, library = (
        torch.library.get_kernel("aten::_convolution", "CPU"),
        torch.library.Library("aten", "IMPL"),
    )
    library.impl("_convolution", lambda *given: seen.append(1) or below.call_boxed(keys, *given), "CPU")
    try:
        enable(force=True)
        for _ in range(2):
            F.conv2d(x, w), F.conv2d(x.double(), w.double())
    finally:
        library._destroy()
    assert len(seen) == (2 if is_first else 4) and served()["ours"] == 2
    torch.testing.assert_close(F.conv2d(x.double(), w.double()).float(), F.conv2d(x, w), **CLOSE)


def test_kernels_stay_registered_while_another_thread_may_be_inside(served):
    done = threading.Event()
    (thread := threading.Thread(target=done.wait)).start()
    enable(force=True), disable()
    functional(*operands())
    is_registered = "pytorch.c" in torch._C._dispatch_dump("aten::_convolution")
    done.set(), thread.join()
    assert not served() and (is_registered or not tuner.torch.native.linked())


def test_converted_models_outlive_disable(served):
    model = tuner.torch.convert(nn.Conv2d(4, 4, 3), force=True)
    enable(force=True), disable()
    model(operands()[0]), functional(*operands())
    assert served()["ours"] == 1


@pytest.mark.parametrize("path", ["both"])
def test_pytorchs_own_samples(path):
    """In a process of their own, since importing them changes PyTorch's settings for good."""
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("pytorchs_samples.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:]
