"""A fused model among PyTorch's other tools."""

import copy
import gc
import io
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import tuner
from tests.tuner.torch.fusion.models import (
    SHAPE,
    Block,
    assert_close,
    assert_same,
    fused,
    infer,
    is_fused,
    network,
    written,
)
from tests.tuner.torch.interrupts import interrupted_runs
from tuner.torch import convert, placements, problems, revert
from tuner.torch.fusion import entry


def test_one_recording_serves_all_sizes_and_weights(recordings):
    plain = Block().eval()
    ours = fused(plain)
    for size in (3, 4, 5):
        ours.load_state_dict(copy.deepcopy(plain.state_dict()), assign=True)
        assert_same(plain, ours, torch.randn(size, 4, size, 6))
    assert recordings == [ours]


def test_a_module_that_keeps_changing_is_not_recorded_for_ever(recordings):
    plain = written(lambda self, x, gain: self.conv(x).relu() * gain)
    ours, x = fused(plain), torch.randn(SHAPE)
    for gain in range(20):
        assert_close(infer(ours, x, gain), infer(plain, x, gain))
    assert len(recordings) == 1 + entry.SPARE_RECORDINGS


def test_a_part_is_fused_when_it_is_called_alone(epilogues):
    plain = network()
    assert_same(plain[0], fused(plain)[0])
    assert len(epilogues()) == 3


def test_empty_strided_and_channels_last_inputs():
    plain, x = network(), torch.randn(3, 4, 6, 12)
    ours = fused(plain)
    for each in (x, x[..., ::2], x.to(memory_format=torch.channels_last), x[:0], x[:1].expand(3, -1, -1, -1)):
        found, expected = infer(ours, each), infer(plain, each)
        assert_close(found, expected)
        assert found.stride() == expected.stride()


@pytest.mark.parametrize("warm", [False, True])
def test_a_wrong_input_raises_pytorchs_error_and_does_no_harm(warm, epilogues):
    plain = network()
    ours, messages = fused(plain), []
    if warm:
        assert_same(plain, ours)
    for model in (ours, plain):
        with pytest.raises(RuntimeError) as caught:
            infer(model, torch.randn(2, 5, 6, 6))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]
    epilogues()
    assert_same(plain, ours)
    assert len(epilogues()) == 6


def test_a_frozen_model_is_fused_until_something_needs_a_gradient(epilogues):
    ours, x = fused(Block().eval().requires_grad_(False)), torch.randn(SHAPE)
    assert not ours(x).requires_grad and len(epilogues()) == 3
    assert ours(x.clone().requires_grad_()).requires_grad
    ours.bn2.bias.requires_grad_()
    assert ours(x).requires_grad


def test_autocast(epilogues):
    plain, x = network(), torch.randn(SHAPE)
    ours = fused(plain)
    assert_same(plain, ours, x), epilogues()
    with torch.autocast("cpu"):
        found, expected = infer(ours, x), infer(plain, x)
    assert found.dtype is expected.dtype is torch.bfloat16 and len(epilogues()) == 6
    exact = infer(plain, x)
    assert (found - exact).norm() <= 2 * (expected - exact).norm()


def test_inference_mode(epilogues):
    plain = network()
    with torch.inference_mode():
        ours = fused(plain)
        assert_same(plain, ours)
    assert_same(plain, ours)
    assert len(epilogues()) == 12


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def replicated(model):
    """As `DataParallel` does it."""
    replica = model._replicate_for_data_parallel()
    replica._parameters = {name: copy.deepcopy(each) for name, each in model._parameters.items()}
    replica._modules = {name: replicated(each) for name, each in model._modules.items()}
    return replica


def by_its_own_method(model):
    class Copying(nn.Sequential):
        def __deepcopy__(self, memo):
            twin = Copying()
            vars(twin).update({name: copy.deepcopy(each) for name, each in vars(self).items()})
            return twin

    model.__class__ = Copying
    return copy.deepcopy(model)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded, replicated, by_its_own_method])
def test_a_copy_is_fused_and_has_its_own_weights(duplicate, epilogues):
    plain = network()
    ours = fused(plain)
    assert_same(plain, ours), epilogues()
    twin = duplicate(ours)
    ours[0].conv1.weight.data.zero_()
    assert_same(plain, twin)
    assert len(epilogues()) == 6


def test_a_compiled_replica_has_its_own_weights():
    plain = Block().eval()
    ours = fused(plain)
    twin = replicated(ours)
    ours.conv1.weight.data.zero_()
    torch.compiler.reset()
    assert_same(plain, torch.compile(lambda x: twin(x), backend="eager", fullgraph=True))


def test_a_traced_module_is_fused_and_can_be_saved(epilogues):
    plain = Block().eval()
    ours = convert(torch.fx.symbolic_trace(copy.deepcopy(plain)), fuse=True, force=True)
    assert_same(plain, ours)
    assert len(epilogues()) == 3
    assert_same(plain, saved_and_loaded(copy.deepcopy(ours)))
    assert_same(plain, saved_and_loaded(ours))


def test_nothing_is_kept_alive_even_without_the_garbage_collector():
    ours, x = fused(network()), torch.randn(SHAPE)
    ours[6].register_forward_hook(lambda *_: None)  # so that some recordings fail
    ours[0].register_forward_hook(lambda *_: None)
    gc.disable()
    try:
        infer(ours, x)
        references = list(map(weakref.ref, (x, *ours.modules(), *ours.parameters(), *ours.buffers())))
        del ours, x
        assert not [each() for each in references if each() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "callback",
    [lambda skip: lambda y: y + skip, lambda skip: lambda y, skip=skip: y + skip, lambda skip: skip.add],
)
def test_a_callbacks_tensors_are_freed(callback):
    ours, skip = fused(written(lambda self, x, after: after(self.conv(x).relu()))), torch.ones(SHAPE)
    infer(ours, torch.randn(SHAPE), callback(skip))
    reference, skip = weakref.ref(skip), None
    gc.collect()
    assert reference() is None


def test_a_first_call_on_a_tile_does_not_allocate_the_whole_image():
    ours, image = fused(written(lambda self, x: self.conv(x.relu_()).relu())), torch.zeros(1, 4, 500, 500)
    with torch.profiler.profile(profile_memory=True) as profile:
        infer(ours, image[..., :8, :8])
    assert max(event.self_cpu_memory_usage for event in profile.events()) < image.nbytes / 10


def test_revert_leaves_nothing(epilogues):
    plain = network()
    ours = fused(plain)
    assert_same(plain, ours), epilogues()
    assert is_fused(ours) and not is_fused(revert(ours))
    assert [vars(each).keys() for each in ours.modules()] == [vars(each).keys() for each in plain.modules()]


def test_other_libraries_do_not_take_it_for_compiled():
    assert not fused(Block())._compiled_call_impl


def test_threads():
    plain = network()
    ours, inputs = fused(plain), [torch.randn(2, 4, 6, 4 + index % 3) for index in range(12)]
    with ThreadPoolExecutor(3) as pool:
        assert_close(list(pool.map(lambda x: infer(ours, x), inputs)), [infer(plain, x) for x in inputs])


class Doubling(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), named=None):
        result = function(*arguments, **(named or {}))
        return 2 * result if function is F.batch_norm else result


def under_a_mode(model, x):
    with Doubling():
        return model(x)


def counted(model, x):
    with FlopCounterMode(display=False) as counter:
        return model(x), counter.get_total_flops()


def with_a_tangent(model, x):
    with torch.autograd.forward_ad.dual_level():
        return tuple(torch.autograd.forward_ad.unpack_dual(model(torch.autograd.forward_ad.make_dual(x, x))))


class Marked(torch.Tensor):
    pass


def compiled_in_place(model, x):
    model.compile(backend="eager", fullgraph=True)
    return model(x)


def with_a_graph_break(model, x):
    model.bn1.register_forward_hook(lambda *_: torch._dynamo.graph_break())
    return torch.compile(nn.Sequential(model), backend="eager")(x)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@pytest.mark.parametrize(
    "tool",
    [
        under_a_mode,
        counted,
        with_a_tangent,
        compiled_in_place,
        with_a_graph_break,
        lambda model, x: torch.vmap(model)(torch.stack([x, -x])),
        lambda model, x: model(x.as_subclass(Marked)),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x, check_trace=False)(-x),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript"
            ),
        ),
        lambda model, x: torch.fx.symbolic_trace(model).shortcut._modules["0"](x),
        lambda model, x: torch.export.export(model, (x,)).module()(x),
        lambda model, x: torch.compile(model, backend="eager", fullgraph=True)(x),
        lambda model, x: torch.compile(lambda x: model(x), backend="eager", fullgraph=True)(x),
        lambda model, x: torch.export.export(nn.Sequential(model), (x,), strict=True).module()(x),
    ],
)
def test_tools_see_the_models_own_operations(tool, epilogues):
    plain, x = Block().eval(), torch.randn(SHAPE)
    ours = fused(plain)
    infer(ours, x), epilogues()
    torch.compiler.reset()
    assert_close(infer(tool, ours, x), infer(tool, plain, x))
    assert not epilogues()


def test_a_survey_lists_what_a_call_looks_up_and_leaves_no_trace(looked_up):
    model, x = network(), torch.randn(SHAPE)
    with torch.no_grad():
        found = problems(model, x, fuse=True)
        layers = [each.layer for each in placements(model, x, fuse=True)]
    assert layers == ["0.conv1", "0.shortcut.0", "0.conv2", "1", "4", "6"]
    assert not is_fused(model) and not looked_up()
    infer(fused(model), x)
    assert {problem.key for problem in found} == looked_up()


def test_settings_that_change_between_calls(looked_up):
    model, x = fused(Block().eval()), torch.randn(SHAPE)
    infer(model, x)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        infer(model, x)
    assert sum("deterministic" in key for key in looked_up()) == 3
    with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError):
        infer(model, x)


def test_wherever_a_recording_is_interrupted_autograd_still_saves_tensors():
    def is_place(frame, event):
        is_near = frame.f_code.co_filename.endswith(("recording.py", "autograd/graph.py"))
        return is_near and event in ("call", "c_return")

    plain, x = nn.Sequential(nn.Conv2d(4, 4, 1)), torch.randn(SHAPE)
    for chosen in interrupted_runs(lambda: partial(fused(plain), x), is_place):
        assert not torch._C._autograd._top_saved_tensors_default_hooks(False), chosen
    assert chosen > 20
