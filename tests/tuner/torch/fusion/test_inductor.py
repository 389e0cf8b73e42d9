"""The Inductor pass."""

import re
import subprocess
import sys

import pytest
import torch
import torch._inductor.compile_fx
from torch import nn
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.utils import get_code
from torch.nn import functional as F

import tuner
from tests.tuner.torch.fusion.models import SHAPE, Block, assert_close, infer, with_statistics, written
from tuner.torch.fused import activate
from tuner.torch.inductor import graph_pass
from tuner.torch.inductor.operator import FUSED_CONVOLUTION


@pytest.fixture(autouse=True)
def enabled():
    torch.compiler.reset()
    tuner.torch.enable(force=True)
    # Or Inductor would hand CPU convolutions to oneDNN's own ops.
    # Probing the C++ compiler for vector instructions and precompiling headers would take most of a minute.
    settings = {"fx_graph_cache": False, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with torch.backends.mkldnn.flags(enabled=False), config.patch(settings):
        yield
    tuner.torch.disable()


def rewritten(model, *inputs):
    """The result of the graph that Inductor would lower. Its fused ops run as they are, with no compiler."""

    def compile_graph(module, examples, **options):
        torch._inductor.compile_fx.fake_tensor_prop(module, examples)
        config.post_grad_custom_post_pass(module.graph)
        module.graph.eliminate_dead_code()
        module.graph.lint()
        module.recompile()
        return torch._functorch.aot_autograd.make_boxed_func(module)

    def backend(module, examples):
        return torch._inductor.compile_fx.compile_fx(module, examples, compile_graph)

    with torch._functorch.config.patch(enable_autograd_cache=False):
        return torch.compile(model, backend=backend, fullgraph=True)(*inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_activation_is_recognised(dtype, epilogues):
    names = ["relu", "relu6", "silu", "gelu", "gelu_tanh", "hardswish", "leaky_relu"]
    layers = nn.ModuleList(nn.Conv2d(4, 4, 1) for _ in names).to(dtype)

    def model(x):
        return [activate(layer(x), name, 0.3) for layer, name in zip(layers, names, strict=True)]

    x = 8 * torch.randn(SHAPE, dtype=dtype)
    tolerance = 1e-4 if dtype is torch.float32 else 0.03
    torch.testing.assert_close(infer(rewritten, model, x), infer(model, x), rtol=tolerance, atol=tolerance)
    assert epilogues() == [f"bias {name}" for name in names]


def pair(self, x):
    return self.unpadded(F.silu(self.conv(x)))


CASES = {
    "between convolutions": (pair, ["bias silu", "bias"]),
    "residual": (lambda self, x: ((x + self.conv(x)) / 1.0).relu(), ["bias residual relu"]),
    "late residual": (lambda self, x: x + F.silu(self.conv(x)), ["bias residual silu late"]),
    "computed late residual": (lambda self, x: x.sin() + F.silu(self.conv(x)), []),
    "late scale": (lambda self, x: (x + self.conv(x)) / 3, ["bias residual late-scale"]),
    "scale into a reduction": (lambda self, x: ((x + self.conv(x)) / 3).sum(), ["bias residual"]),
    "shortcut": (lambda self, x: (self.conv(x) + self.conv(-x)).sum(), ["bias", "bias residual"]),
    "padding": (lambda self, x: self.unpadded(F.pad(x, (0, 1, 1, 0))).sum(), ["uneven bias"]),
    "one padding for all axes": (
        lambda self, x: F.conv2d(F.pad(x, (1, 1)), self.conv.weight, padding="valid").relu(),
        ["relu"],
    ),
    "used twice": (lambda self, x: ((y := self.conv(x)).relu(), y), ["bias"]),
    "padded signal as its own filter": (lambda self, x: F.conv2d(y := F.pad(x, (1, 1)), y).relu(), ["relu"]),
    "into a reduction": (lambda self, x: self.conv(x).relu().mean(), []),
    "computed residual": (lambda self, x: self.conv(x) + x.sin(), []),
    "broadcast": (lambda self, x: self.conv(x) + self.channel, []),
    "scaled residual": (lambda self, x: torch.add(self.conv(x), x, alpha=2), []),
    "nearly relu6": (lambda self, x: F.hardtanh(self.conv(x), 0, 5), []),
    "padding with ones": (lambda self, x: self.unpadded(F.pad(x, (0, 1), value=1)).sum(), []),
}


@pytest.mark.parametrize(("forward", "expected"), CASES.values(), ids=CASES)
def test_it_fuses_only_what_saves_a_pass(forward, expected, epilogues):
    model, x = written(forward), torch.randn(SHAPE)
    assert_close(infer(rewritten, model, x), infer(model, x))
    assert epilogues() == expected


def test_training_graphs_are_left_alone(epilogues):
    rewritten(written(pair), torch.randn(SHAPE)).sum().backward()
    assert not epilogues()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_frozen_norms_and_layout_through_inductor(device, epilogues):
    model, x = with_statistics(Block()).to(device), torch.randn(SHAPE, device=device)
    with (
        config.patch(freezing=True, force_layout_optimization=True),
        torch.backends.cudnn.flags(True, allow_tf32=False),
    ):
        compiled = torch.compile(model, mode="reduce-overhead" if device == "cuda" else None)
        for sign in (1, -1, 1):
            found, expected = infer(compiled, sign * x), infer(model, sign * x)
            assert_close(found, expected)
            assert found.stride() == expected.stride()
        assert epilogues()[:3] == ["bias relu", "bias", "bias residual relu"]
        tuner.torch.disable()
        assert_close(infer(compiled, x), expected)


def generated_code(model, x):
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        return infer(get_code, torch.compile(model), x)[0]


def test_fused_layers_read_each_others_results_with_no_copy():
    model = nn.Sequential(*[layer for _ in range(3) for layer in (nn.Conv2d(4, 4, 3, padding=1), nn.ReLU())])
    with config.patch(force_layout_optimization=True):
        code = generated_code(model, torch.randn(SHAPE))
    assert (
        code.count("= torch.ops.convtune.fused_convolution") == 3 and "extern_kernels.convolution" not in code
    )
    assert len(re.findall(r"empty_strided_cpu\(\(2, 4, 6, 6\)", code)) <= 2  # the input's and the result's


def test_layers_that_are_left_alone_keep_their_layout():
    pointwise, grouped = torch.randn(256, 256, 1, 1), torch.randn(256, 8, 3, 3)

    def block(x):
        x = F.conv2d(F.conv2d(x, pointwise).relu(), pointwise).relu()
        return F.conv2d(x, grouped, padding=1, groups=32).mean((2, 3))

    def strides():
        code = generated_code(block, torch.randn(2, 256, 8, 8))
        return re.search(r"groups=32.*\n.*?\(2, 256, 8, 8\), (\([\d, ]+\))", code)[1]

    with_convtune = strides()
    tuner.torch.disable()
    assert with_convtune == strides()


def test_precompiled_code_does_not_need_convtune():
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        key = graph_pass.EpiloguePass(None).uuid()
    with config.patch({"triton.autotune_at_compile_time": True}):
        assert "convtune" not in generated_code(written(pair), torch.randn(SHAPE))
    assert key != graph_pass.EpiloguePass(None).uuid()


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_upsampling_is_folded(dynamic, needs_gradient, looked_up):
    model = written(lambda self, x: self.conv(F.interpolate(x, scale_factor=2.0)).relu())
    x = torch.randn(SHAPE)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 3)
    with torch.set_grad_enabled(needs_gradient):
        found = rewritten(model, x)
        assert [key[:8] for key in looked_up()] == ["bwd-data"]
        assert_close(found, expected := model(x))
    if needs_gradient:
        assert_close(*[torch.autograd.grad(y.sin().mean(), model.conv.weight) for y in (found, expected)])


class Noting(CustomGraphPass):
    def __init__(self, identity):
        self.identity, self.targets = identity, []

    def __call__(self, graph):
        self.targets += [node.target for node in graph.nodes]

    def uuid(self):
        return self.identity


def test_the_users_pass_runs_first_and_comes_back(epilogues):
    tuner.torch.disable()
    with config.patch(post_grad_custom_post_pass=(theirs := Noting("a"))):
        tuner.torch.enable(force=True), tuner.torch.enable(force=True)
        infer(rewritten, written(pair), torch.randn(SHAPE))
        tuner.torch.disable()
        assert config.post_grad_custom_post_pass is theirs
    assert (
        theirs.targets.count(torch.ops.aten.convolution.default) == 2
        and FUSED_CONVOLUTION not in theirs.targets
    )
    assert len(epilogues()) == 2


def test_the_cache_key_covers_state_version_and_the_users_pass(monkeypatch):
    def key(earlier=None):
        return graph_pass.EpiloguePass(earlier).uuid()

    keys = [key(), key(Noting("a")), key(Noting("b"))]
    assert key() == keys[0] and key(Noting(None)) is None and key(lambda graph: None) is None
    with tuner.options(find_mode="db-only"):
        keys.append(key())
    for switch in (
        tuner.torch.disable,
        tuner.torch.enable,
        lambda: monkeypatch.setattr(tuner, "__version__", "0"),
    ):
        switch()
        keys.append(key())
    assert len(set(keys)) == len(keys)


def test_enable_leaves_importing_inductor_to_the_compiler():
    script = """
import sys, tuner.torch
tuner.torch.enable()
assert "torch._inductor" not in sys.modules and "torch._dynamo" not in sys.modules
import torch._inductor.compile_fx
print(type(torch._inductor.config.post_grad_custom_post_pass).__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "EpiloguePass"
