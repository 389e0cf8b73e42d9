import json
import runpy
import sys
from pathlib import Path

import pytest

from perfdb import Database, Trial
from solvers.device import NAMED_DEVICES
from solvers.igemm import cost
from solvers.problem import Problem
from solvers.registry import all_solvers
from tests.perfdb.rows import searched
from tests.solvers.igemm.configs import hopper_config

SCRIPT = Path(__file__).parents[3] / "scripts" / "records" / "fit_igemm_cost.py"


def test_the_fitting_script_learns_slower_tensor_cores_from_trials(tmp_path, monkeypatch):
    device, solver = NAMED_DEVICES["h100"], all_solvers()["igemm-fwd-wgmma"]
    problem = Problem.parse("fwd-fp16-NHWC-n32-c256-k256-g1-i28x28-f3x3-p1x1-s1x1-d1x1")
    truth = cost.Fit(**vars(cost.FIT) | {"tensor_share": 2 * cost.FIT.tensor_share})
    times_us = [
        (config, cost.cost_us(solver.tiling(problem, device, config), truth))
        for config in solver.configs(problem, device)[::8]
    ]
    trials = [
        Trial(solver=solver.name, solver_version=solver.version, config=config, outcome="ok", time_us=time_us)
        for config, time_us in times_us
    ]
    Database(tmp_path / "trials.db").store(searched(*trials, key=problem.key, device=device.name))
    monkeypatch.setattr(cost, "FIT_PATH", tmp_path / "fit.json")
    monkeypatch.setattr(sys, "argv", [str(SCRIPT), str(tmp_path / "trials.db")])
    monkeypatch.setattr(sys, "path", sys.path[:])
    runpy.run_path(str(SCRIPT), run_name="__main__")
    fitted = json.loads(cost.FIT_PATH.read_bytes())
    assert fitted["tensor_share"] == pytest.approx(truth.tensor_share, rel=0.1)
    assert fitted["pack_us"] == cost.FIT.pack_us  # no trial packs


def test_long_steps_do_not_pay_where_they_leave_only_two_stages():
    device = NAMED_DEVICES["h100"]
    problem = Problem.parse("fwd-bf16-NHWC-n1-c384-k256-g1-i200x256-f3x3-p1x1-s1x1-d1x1")
    solver, tile = hopper_config(
        problem, tile_m=128, tile_n=256, warpgroups=2, swapped=1, shares_taps=1, sharing=2
    )
    short, long = (solver.tiling(problem, device, tile | {"depth_bytes": size}) for size in (64, 128))
    assert long.pipeline.stages == 2 < short.pipeline.stages
    assert cost.cost_us(short) < cost.cost_us(long)
