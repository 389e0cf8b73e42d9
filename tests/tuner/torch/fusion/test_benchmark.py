"""`tuner.torch.benchmark`."""

import copy

import pytest
import torch
from torch import nn

import tuner
from tests.tuner.torch.fusion.models import SHAPE, assert_close, fused, infer, is_fused, written
from tuner.torch import benchmark, comparison, scope


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(comparison, "_ROUND_S", 0)


def forward(self, x):
    for _ in range(2):
        x = self.bn(self.conv(x)).relu()
    return self.unpadded(x).tanh()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_tells_what_ran_and_what_was_fused(device, epilogues):
    model, x = fused(written(forward)).to(device), torch.randn(SHAPE, device=device)
    result = infer(benchmark, model, x)
    rows = sorted(result.rows, key=lambda row: row.calls)
    assert [(row.calls, row.fused, row.not_fused) for row in rows] == [
        (1, ("bias",), "tanh follows"),
        (2, ("bias", "norm", "relu"), ""),
    ]
    assert all(row.pytorch_us > 0 and row.convtune_us > 0 and row.solver != "pytorch" for row in rows)
    # Only convtune's side fuses: two steps to warm up, two to size a round, and one in each round.
    assert len(epilogues()) == 3 * (4 + comparison._ROUNDS)
    lines = str(result).splitlines()
    assert len(lines) == 4 and lines[-1].endswith(f"{result.pytorch_ms / result.convtune_ms:.2f}x")
    assert all(any(line.startswith(row.problem.key) for line in lines) for row in rows)
    assert is_fused(model) and scope.level_of(model) == scope.FORCED


def test_it_says_why_a_module_is_not_fused():
    model = written(forward)
    model.bn.register_forward_hook(lambda *_: None)
    rows = infer(benchmark, model, torch.randn(SHAPE)).rows
    assert {(row.solver, row.not_fused) for row in rows} == {("pytorch", "Model: its BatchNorm2d has a hook")}


def test_a_training_step_leaves_no_trace():
    model, x = nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.Dropout()), torch.randn(SHAPE)
    handle = model[0].register_forward_hook(lambda *_: None)
    before = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    rows = benchmark(model, x).rows
    assert {(row.problem.direction, row.not_fused) for row in rows if row.problem.operation == "conv"} == {
        ("fwd", "a gradient is needed"),
        ("bwd-weights", "a gradient is needed"),
    }
    assert_close((model.state_dict(), torch.get_rng_state()), before)
    assert model[0].weight.grad is None and not is_fused(model) and scope.process_level() == scope.OFF
    handle.remove()
    assert not model[0]._forward_hooks


def test_a_failing_step_leaves_the_model_and_the_process_as_they_were():
    model = fused(written(forward))
    tuner.torch.enable()
    try:
        with pytest.raises(RuntimeError, match="channels"):
            benchmark(model, torch.randn(2, 5, 6, 6))
        assert is_fused(model) and scope.level_of(model) == scope.FORCED
        assert scope.process_level() == scope.ON
    finally:
        tuner.torch.disable()


def test_it_wants_a_callable():
    with pytest.raises(TypeError, match="callable"):
        benchmark(torch.randn(SHAPE))


def test_it_takes_any_callable_and_leaves_its_models_as_they_were():
    first, second = written(forward), nn.Sequential(nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.SiLU())
    before = copy.deepcopy(second.state_dict())
    rows = infer(benchmark, lambda x: second(first(x)), torch.randn(SHAPE)).rows
    assert {row.fused for row in rows} == {("bias", "norm", "relu"), ("bias",), ("silu",)}
    assert_close(second.state_dict(), before)
    assert not is_fused(first) and not is_fused(second)


def test_it_names_the_module_that_ends_a_chain():
    model = written(lambda self, x: self.seen.append(1) or self.inner(x) + x)
    model.inner = nn.Sequential(nn.Conv2d(4, 4, 1))
    (row,) = infer(benchmark, model, torch.randn(SHAPE)).rows
    assert row.not_fused.startswith("the module returns the value; Model: it changes the length of a list")
