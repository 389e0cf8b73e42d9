"""Programs that the first release ran in db-only still run, on the records that it tuned."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tuner
from perfdb import Database, Entry, Trial
from solvers.registry import all_solvers
from tuner.torch import convert, problems


class Functional(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight.flip(2), self.bias, self.stride)


class Padded(nn.Conv2d):
    def forward(self, x):
        return super().forward(F.pad(x, (1, 0)))


def assert_same_step(plain, ours, x):
    results = []
    for model in (plain, ours):
        y = model(x)
        results.append([y, *torch.autograd.grad(y.square().sum(), list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("layer", [nn.Conv2d, nn.ConvTranspose2d])
def test_a_chain_that_needs_a_gradient_is_served_by_its_fused_forms_record(layer, path, served):
    plain = nn.Sequential(layer(4, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU()).eval()
    x = torch.randn(2, 4, 7, 7)
    forward, *backward = problems(plain[0].train(), x)
    tuner.tune([f"{forward.key.removesuffix('-tf32')}-bias-relu-tf32", *backward], device="cpu", trials=1)
    ours = convert(copy.deepcopy(plain.eval()), fuse=True, force=True)
    with tuner.options(find_mode="db-only"):
        assert_same_step(plain, ours, x)
        assert served()["ours"] == 2
        with pytest.raises(tuner.NotTunedError):
            ours(x[:1])


@pytest.mark.parametrize("fuse", [False, True])
def test_only_enable_asks_for_a_functional_calls_record(fuse, path, served):
    plain, x = nn.Sequential(Padded(4, 13, 3), nn.ReLU(), Functional(13, 13, 3, 2)), torch.randn(2, 4, 9, 9)
    plain[0].stride = 1
    ours = convert(copy.deepcopy(plain), fuse=fuse, force=True)
    with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError, match="s1x1"):
        ours(x)
    tuner.tune(problems(plain[0], x), device="cpu", trials=1)
    with tuner.options(find_mode="db-only"):
        assert_same_step(plain, ours, x)
        assert (served()["ours"], served()["pytorch"]) == (2, 3)
        with torch.no_grad():
            torch.testing.assert_close(copy.deepcopy(ours).eval()(x), plain(x))
    tuner.torch.enable(force=True)
    with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError, match="s2x2"):
        plain[2](torch.randn(2, 13, 9, 9))


def test_a_config_that_was_wrong_on_the_plain_problem_is_not_borrowed(user_db):
    model, x = convert(nn.Conv2d(4, 6, 3).eval(), force=True), torch.randn(2, 4, 7, 7)
    (plain,) = problems(model, x)
    with tuner.options(only_solver="direct"):
        (fused,) = tuner.tune([replace(plain, activation="relu")], device="cpu", trials=1)
    version = all_solvers()["direct"].version
    wrong = Trial(solver="direct", solver_version=version, config=fused.config, outcome="wrong")
    Database(user_db).store(Entry("cpu", plain.key, trials=(wrong,)))
    with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError):
        model(x)
