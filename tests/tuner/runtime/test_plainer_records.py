"""Records of a layer with a folded norm serve it with a scale, and with later activations."""

from dataclasses import replace

import pytest

import tuner
from perfdb import Database, Entry, Record, Search
from solvers.device import CPU, named_device
from solvers.registry import all_solvers
from tuner import settings

LAYER = "fwd-fp32-NHWC-n2-c24-k40-g1-i9x9-f1x1-p0x0-s1x1-d1x1"
TRANSPOSED = LAYER.replace("fwd", "bwd-data")


def store(key, device=CPU, **times_us):
    problem, solvers = tuner.Problem.parse(key), [all_solvers()[name.replace("_", "-")] for name in times_us]
    records = tuple(
        Record(
            solver=each.name,
            solver_version=each.version,
            config=each.default_config(problem, device),
            time_us=us,
        )
        for each, us in zip(solvers, times_us.values(), strict=True)
    )
    search = Search(solvers={each.name: each.version for each in solvers}, complete=True)
    Database(settings.current().db).store(Entry(device.name, key, records, (search,)))
    settings.renew()


def served(key, device="cpu", mode="db-only"):
    with tuner.options(find_mode=mode):
        best = tuner.find(key, device)[0]
    assert best.problem.key == key
    return best.solver, best.source


@pytest.mark.parametrize(
    ("tuned", "called"),
    [
        (f"{LAYER}-bias-residual-relu", f"{LAYER}-bias-residual-scale-relu"),
        (f"{LAYER}-bias", f"{LAYER}-bias-scale-hardswish"),
        (f"{LAYER}-bias", f"{LAYER}-bias-residual-leaky_relu"),
        (LAYER, f"{LAYER}-bias-scale-silu"),
        (f"{TRANSPOSED}-bias", f"{TRANSPOSED}-bias-residual-scale-relu"),
        (
            "fwd-fp32-NCHW-n1-c4-k4-g1-i9x9-f3x3-p0x0-s2x2-d1x1",
            "fwd-fp32-NCHW-n1-c4-k4-g1-i8x8-f3x3-p0x0-s2x2-d1x1-o4x4-bias-scale",
        ),
    ],
)
def test_the_old_record_serves_db_only(tuned, called):
    with pytest.raises(tuner.NotTunedError):
        served(called)
    store(tuned, direct=5)
    assert served(called) == ("direct", "user")


def test_a_problems_own_record_comes_first():
    store(f"{LAYER}-bias", direct=5)
    store(f"{LAYER}-bias-scale", im2col_gemm=9)
    assert served(f"{LAYER}-bias-scale") == ("im2col-gemm", "user")


def test_an_epilogue_of_the_first_release_still_needs_its_own_record():
    store(f"{LAYER}-bias", direct=5)
    with pytest.raises(tuner.NotTunedError):
        served(f"{LAYER}-bias-relu")


def test_a_slow_runner_up_only_serves_where_nothing_may_be_predicted():
    problem = replace(tuner.Problem.parse(LAYER), dtype="fp16", n=64, c=256, k=256, bias=True)
    store(problem.key, named_device("h100"), gemm_rewrite=5, direct=500)
    scaled = replace(problem, scale=True).key
    assert served(scaled, "h100") == ("direct", "user")
    assert served(scaled, "h100", "fast")[1] == "predicted"
