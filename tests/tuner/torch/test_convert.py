"""Converted layers behave as before. `force` makes the CPU run convtune's solvers."""

import copy
import io
import time
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

import tuner
from perfdb import Database, Entry, Record, Search
from solvers.device import named_device
from tuner.runtime import call
from tuner.select import records
from tuner.torch import convert, placements, problems, revert, survey


class Causal(nn.Conv3d):
    def forward(self, x, gain=2):
        return super().forward(nn.functional.pad(x, (0, 0, 0, 0, 2, 0))) * gain


class Cropped(nn.ConvTranspose1d):
    def forward(self, x):
        return super().forward(x, output_size=[2 * x.shape[-1] + 2])[..., 1:]


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


LAYERS = {
    "1d": (lambda: nn.Conv1d(4, 6, 3, stride=2, groups=2), (2, 4, 9)),
    "unbatched": (lambda: nn.Conv2d(3, 4, 3, padding="valid"), (3, 6, 6)),
    "same-even": (lambda: nn.Conv2d(3, 4, (2, 3), padding="same", dilation=(3, 2)), (2, 3, 6, 6)),
    "reflect": (lambda: nn.Conv2d(3, 4, 3, padding=2, padding_mode="reflect", bias=False), (2, 3, 6, 6)),
    "causal": (lambda: Causal(2, 3, 3, padding=(0, 1, 1)), (1, 2, 3, 4, 4)),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2, 1, output_padding=1, groups=2), (2, 4, 5, 5)),
    "transposed-3d": (lambda: nn.ConvTranspose3d(2, 3, 2, 2), (1, 2, 3, 3, 3)),
    "output-size": (lambda: Cropped(2, 3, 3, 2), (2, 2, 5)),
    "weight-norm": (lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), (2, 2, 6)),
    "spectral-norm": (lambda: parametrizations.spectral_norm(nn.ConvTranspose1d(2, 3, 3)), (2, 2, 6)),
    "old-weight-norm": (lambda: old_weight_norm(nn.Conv1d(2, 3, 3)), (2, 2, 6)),
}


def twins(build, **options):
    """The same model twice, the second converted."""
    models = []
    for _ in range(2):
        torch.manual_seed(1)
        models.append(build())
    return models[0], convert(models[1], force=True, **options)


def step(model, x):
    x = x.clone().requires_grad_()
    y = model(x)
    return y, *torch.autograd.grad(y.float().sin().sum(), [x, *model.parameters()])


def assert_same_step(before, after, x, **tolerances):
    expected, results = step(before, x), step(after, x)
    torch.testing.assert_close(results, expected, **tolerances or dict(rtol=1e-4, atol=1e-4))
    assert results[0].stride() == expected[0].stride()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", LAYERS)
def test_layers_keep_their_results_gradients_and_state(name, looked_up):
    build, shape = LAYERS[name]
    before, after = twins(build)
    assert repr(after) == repr(before) and list(after.state_dict()) == list(before.state_dict())
    assert_same_step(before, after, torch.randn(shape))
    assert {key.split("-fp32")[0] for key in looked_up()} == {"fwd", "bwd-data", "bwd-weights"}


def test_output_padding_beyond_the_stride():
    before, after = twins(lambda: nn.ConvTranspose2d(2, 3, 3, dilation=3, output_padding=2))
    assert_same_step(before, after, torch.randn(2, 2, 4, 4))


@pytest.mark.parametrize("x_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("w_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("channels", "taps"), [(1, 3), (4, 1), (4, 3)])
def test_the_memory_format_is_pytorchs(x_format, w_format, channels, taps):
    before, after = twins(lambda: nn.Conv2d(channels, 4, taps).to(memory_format=w_format))
    assert_same_step(before, after, torch.randn(2, channels, 5, 5).to(memory_format=x_format))


def test_conv1d_stays_contiguous_for_a_transposed_input():
    assert convert(nn.Conv1d(3, 4, 3), force=True)(torch.randn(2, 7, 3).transpose(1, 2)).is_contiguous()


def test_parameters_hooks_copies_and_parametrizations_survive(looked_up):
    layer, x, seen = Causal(2, 3, 3), torch.randn(1, 2, 3, 4, 4), []
    parametrize.register_parametrization(layer, "weight", nn.Tanh())
    bystander, parameters = copy.deepcopy(layer), list(layer.parameters())
    hook = layer.register_forward_hook(lambda *_: seen.append(1))
    assert convert(convert(layer), force=True) is layer and isinstance(layer, Causal)
    assert all(a is b for a, b in zip(parameters, layer.parameters(), strict=True))
    expected = bystander(x)
    assert not looked_up()
    torch.testing.assert_close(layer(x), expected)
    hook.remove()
    parametrize.remove_parametrizations(layer, "weight")
    torch.save(layer, file := io.BytesIO())
    for clone in (copy.deepcopy(layer), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert type(clone) is type(layer)
        torch.testing.assert_close(clone(x), expected)
    assert seen == [1] and looked_up()


def test_a_lazy_layer_stays_converted(looked_up):
    layer = convert(nn.LazyConv2d(4, 3), force=True)
    layer(torch.randn(1, 2, 5, 5)), layer(torch.randn(2, 2, 5, 5))
    assert len(looked_up()) == 2


def test_autocast_tf32_and_determinism_reach_the_key(looked_up):
    (before, after), x = twins(lambda: nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 5, 5)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_step(before, after, x, rtol=0.03, atol=0.06)
    assert {key.split("-NCHW")[0] for key in looked_up()} == {"fwd-bf16", "bwd-data-bf16", "bwd-weights-bf16"}
    for flag in (False, True):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=flag, deterministic=flag):
            assert {(each.tf32, each.deterministic) for each in problems(after, x)} == {(flag, flag)}


def test_what_convtune_cannot_run_stays_with_pytorch(looked_up):
    layer = convert(nn.Conv2d(3, 4, 3), force=True)
    assert layer(torch.randn(0, 3, 5, 5)).shape == (0, 4, 3, 3)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        layer(torch.randn(1, 2, 5, 5))
    with tuner.options(only_solver="gemm-rewrite"):
        step(layer, torch.randn(1, 3, 5, 5))
    assert layer.double()(torch.randn(1, 3, 5, 5).double()).dtype == torch.float64
    assert layer.to("meta")(torch.empty(1, 3, 5, 5, device="meta").double()).is_meta
    convert(nn.Conv2d(3, 4, 3))(torch.randn(1, 3, 5, 5))
    assert not looked_up()


def test_second_derivatives_transforms_and_checkpoints():
    x = torch.randn(2, 3, 5, 5, requires_grad=True)

    def results(layer):
        (dx,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        penalty = torch.autograd.grad(dx.square().sum(), layer.weight)
        recomputed = torch.autograd.grad(checkpoint(layer, x, use_reentrant=False).square().sum(), x)
        return penalty, recomputed, torch.vmap(layer)(x[None]), torch.func.jvp(layer, (x,), (x,))

    torch.testing.assert_close(*map(results, twins(lambda: nn.Conv2d(3, 4, 3))), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("compiled", [False, True])
def test_options_reach_the_backward_pass(compiled, caplog, looked_up):
    layer = convert(nn.Conv2d(3, 4, 1), force=True)
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    with tuner.options(only_solver="direct"):
        y = run(torch.randn(2, 3, 5, 5, requires_grad=True))
    y.sum().backward()
    assert len(looked_up()) == 3 == sum(": direct [" in line for line in caplog.messages)


def test_compile_keeps_one_graph_for_any_batch(looked_up):
    def build():
        layers = nn.Conv2d(3, 4, 3, padding="same"), nn.ReLU(), nn.ConvTranspose2d(4, 2, 2, 2)
        return nn.Sequential(*layers).to(memory_format=torch.channels_last)

    before, after = twins(build)
    compiled = torch.compile(after, backend="aot_eager", fullgraph=True, dynamic=True)
    assert_same_step(before, compiled, torch.randn(2, 3, 5, 5))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_same_step(before, compiled, torch.randn(7, 3, 5, 5))
    assert len(looked_up()) == 12


def test_the_ops_of_earlier_exports_still_run(looked_up):
    x, w, bias, residual = (
        torch.randn(s, requires_grad=True) for s in [(2, 3, 4), (5, 3, 1), (5,), (2, 5, 4)]
    )
    how = (False, True, [1], [0], [1], False, [0], 1)
    expected = (nn.functional.conv1d(x, w, bias) + residual).relu()
    for op in (torch.ops.convtune.convolution, torch.ops.convtune.convolution_no_grad):
        y = op(x, w, bias, residual, "relu", *how)
        torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), (x, w)) for each in (y, expected)))
    (dx,) = torch.autograd.grad(nn.functional.conv1d(x, w), x, residual)
    torch.testing.assert_close(torch.ops.convtune.convolution_gradient(residual, x, w, True, *how), dx)
    assert len(looked_up()) == 3
    with torch.no_grad():  # as the problem that the release's databases hold
        torch.testing.assert_close(op(x, w, bias, residual, "relu", *how), expected)
    assert any("-bias-residual-relu" in key for key in looked_up())


@torch.no_grad()
def test_a_model_that_the_first_release_saved_is_still_converted_and_fused(looked_up):
    model, x, y = torch.load(Path(__file__).parent / "fixtures/converted-0.1.pt", weights_only=False)
    assert [type(each) for each in (model, model[0], model[3])] == [
        nn.Sequential,
        nn.Conv2d,
        nn.ConvTranspose2d,
    ]
    torch.testing.assert_close(model(x), y)
    assert len(looked_up()) == 2 and any("relu" in key for key in looked_up())


def test_distributed_data_parallel(tmp_path, monkeypatch, looked_up):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (before, after), x = twins(lambda: nn.Conv2d(3, 4, 3)), torch.randn(2, 3, 5, 5)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        for model in (before, nn.parallel.DistributedDataParallel(after, gradient_as_bucket_view=True)):
            model(x).square().sum().backward(), model(x).sum().backward()
    finally:
        time.sleep(0.2)  # gloo's thread needs the GIL to drop its last work, and its destructor holds that
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(after.weight.grad, before.weight.grad, rtol=1e-4, atol=1e-4)
    assert len(looked_up()) == 2


@pytest.mark.xfail(torch.__version__ < "2.10", reason="its strict export refuses a torch.nn root with hooks")
def test_a_traced_layer_has_second_derivatives_and_can_be_trained_after_export():
    before, x = nn.Conv2d(2, 3, 3, bias=False), torch.randn(1, 2, 5, 5, requires_grad=True)
    after = tuner.torch.convert(copy.deepcopy(before), force=True)
    with torch.no_grad():
        exported = torch.export.export(after, (x,), strict=True).module()

    def penalty_gradient(model):
        (dx,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), list(model.parameters()))

    assert "convtune" not in exported.code and "conv2d" in exported.code
    for traced in (torch.compile(after, backend="eager", fullgraph=True), exported):
        torch.testing.assert_close(penalty_gradient(traced), penalty_gradient(before), rtol=1e-4, atol=1e-4)


def test_who_runs_a_problem_on_a_gpu(user_db, monkeypatch):
    a100 = named_device("a100")
    monkeypatch.setattr(call, "CPU", a100)

    def verdict(layer, force=False):
        ((_, site, _),) = survey.calls(layer.eval(), [torch.randn(1, layer.in_channels, 8, 8)], {}, False)
        return survey.placement("", site, force)

    layer = nn.Conv2d(8, 8, 1)
    assert "untuned" in verdict(layer).source and verdict(layer, force=True).source == "predicted"
    with monkeypatch.context() as patch:
        patch.setattr(records.SHIPPED, "devices", lambda: [a100.name])
        assert verdict(layer).source == "predicted"
        with tuner.options(only_solver="direct"):
            assert verdict(layer).solver == "direct"
    problem = verdict(layer).problem
    best = tuner.find(problem, a100)[0]
    record = Record(solver=best.solver, solver_version=1, config=best.config, time_us=5)
    for torch_us, solver in ((6, best.solver), (4, "pytorch")):
        search = Search(solvers={}, complete=True, torch_us=torch_us)
        Database(user_db).store(Entry(a100.name, problem.key, (record,), (search,)))
        assert verdict(layer).solver == solver and verdict(layer, force=True).source == "user"


def test_layers_keep_their_class_and_revert_leaves_no_trace(looked_up):
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ConvTranspose2d(4, 2, 2)), torch.randn(1, 3, 5, 5)
    before = [(type(each), repr(vars(each))) for each in model.modules()]
    assert [type(each) for each in convert(model, fuse=True, force=True)] == [nn.Conv2d, nn.ConvTranspose2d]
    assert revert(model) is model
    assert [(type(each), repr(vars(each))) for each in model.modules()] == before
    model(x).sum().backward()
    assert not looked_up()


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("blur", torch.ones(3, 1, 3, 3))

    def forward(self, x):
        return nn.functional.conv2d(x, self.blur / 9, groups=3)


def test_functional_calls_are_reached_and_listed(looked_up):
    model, x = nn.Sequential(nn.Conv2d(3, 3, 1), Functional()), torch.randn(1, 3, 5, 5)
    found = placements(convert(model, force=True), x)
    assert [(each.layer, each.problem.direction) for each in found] == [
        *[("0", "fwd"), ("1", "fwd")],
        *[("1", "bwd-data"), ("0", "bwd-weights")],
    ]
    assert not looked_up()
    model[1](x)
    assert looked_up() == {found[1].problem.key}


def test_a_plain_twin_stays_with_pytorch_in_both_passes():
    (plain, ours), x = twins(lambda: nn.Conv2d(3, 4, 2)), torch.randn(1, 3, 7, 5, requires_grad=True)
    before = sum(each.calls for each in tuner.torch.usage())
    (ours(x) + plain(x) + plain(x)).sum().backward()
    assert sum(each.calls for each in tuner.torch.usage()) == before + 3


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failed_call_does_not_leave_other_models_converted(error, looked_up):
    class Failing(nn.Conv2d):
        fails = True

        def forward(self, x):
            if self.fails:
                raise error
            return x

    ours, x = convert(nn.Sequential(Failing(3, 4, 3)), force=True), torch.randn(1, 3, 5, 5)
    with pytest.raises(error):
        ours(x)
    if error is KeyboardInterrupt:  # PyTorch runs no hook for it, so the next call mends it
        ours[0].fails = False
        ours(x)
    nn.Conv2d(3, 4, 3)(x)
    assert not looked_up()


def clear_the_hooks(model):
    model._forward_hooks.clear()


def add_hooks_as_in_a_new_process(model):
    """There, PyTorch numbers hooks from zero again."""
    for number in range(torch.utils.hooks.RemovableHandle.next_id):
        if number in model._forward_pre_hooks or number in model._forward_hooks:
            model._forward_pre_hooks[number] = model._forward_hooks[number] = lambda *_: None


@pytest.mark.parametrize("change", [clear_the_hooks, add_hooks_as_in_a_new_process])
def test_the_programs_own_hooks_do_not_change_what_is_converted(change, served):
    (plain, ours), x = twins(lambda: nn.Conv2d(3, 4, 3)), torch.randn(1, 3, 5, 5)
    change(ours)
    ours(x), plain(x), plain(x)
    assert served()["ours"] == 1


def test_a_model_that_is_reverted_while_it_runs_leaves_no_other_converted(served):
    (plain, ours), x = twins(lambda: nn.Conv2d(3, 4, 3)), torch.randn(1, 3, 5, 5)
    ours.register_forward_pre_hook(lambda *_: revert(ours) and None)
    ours(x), plain(x)
    assert not served()


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 2, 1)

    def forward(self, x):
        return x + self.conv(x)


@pytest.mark.parametrize("fuse", [False, True])
def test_repeated_blocks_are_compiled_once(fuse, served):
    torch.compiler.reset()
    before, after = twins(lambda: nn.Sequential(*[Residual() for _ in range(3)]), fuse=fuse)
    for block in after:
        block.compile(backend="eager", fullgraph=True)
    x = torch.randn(1, 2, 4)
    with torch.no_grad():
        after[0](x)
        with torch.compiler.set_stance("fail_on_recompile"):
            torch.testing.assert_close(after(x), before(x))
    assert served()["ours"] == 4


@pytest.mark.parametrize("fuse", [False, True])
def test_a_graph_that_was_compiled_for_the_plain_model_runs_convtunes_kernels(fuse, served):
    torch.compiler.reset()
    models, x = twins(Residual, fuse=fuse), torch.randn(1, 2, 4)
    for model, calls in zip((*models, models[0]), (0, 1, 1), strict=True):
        torch.compile(model, backend="eager")(x)
        assert served()["ours"] == calls


def test_dynamo_exports_one_graph():
    (before, after), x = twins(Residual), torch.randn(1, 2, 4)
    torch.testing.assert_close(torch._dynamo.export(after)(x).graph_module(x), before(x))


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_scripting_says_what_to_do():
    with pytest.raises(AttributeError, match=r"convtune.*enable"):
        torch.jit.script(convert(nn.Sequential(nn.Conv2d(3, 4, 3))))


def test_placements_say_what_runs_where():
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 4, 1)).eval(), torch.randn(1, 3, 5, 5)
    assert [(each.layer, each.solver) for each in placements(model, x)] == [
        ("0", "pytorch"),
        ("1", "pytorch"),
    ]
    with tuner.options(only_solver="gemm-rewrite"):
        first, second = placements(convert(model, force=True), x)
    assert first.solver == "pytorch" and "gemm-rewrite: " in first.source
    assert (second.solver, second.source) == ("gemm-rewrite", "predicted")
