"""`convtune doctor`, on this machine and on stand-ins for others."""

import os
import sys

import pytest

import tuner
from perfdb import Database
from solvers.cuda import compiler, driver
from solvers.device import NAMED_DEVICES
from tuner import settings
from tuner.cli import doctor


@pytest.fixture
def findings(convtune, monkeypatch):
    """Each check's status and detail. The trial is left out, since it starts a process."""
    monkeypatch.setattr(doctor, "_trial", lambda: "")

    def run(*arguments):
        settings.reset()
        outcome = convtune("doctor", "--json", *arguments)
        assert outcome.status == any(row["status"] == "error" for row in outcome.rows)
        return {row["check"]: f"{row['status']}: {row['detail']}" for row in outcome.rows}

    return run


def test_the_version_is_printed(convtune):
    assert convtune("--version").out == f"convtune {tuner.__version__}\n"


def test_a_sound_installation_passes_and_gets_no_database(convtune, user_db):
    outcome = convtune("doctor")
    assert (outcome.status, "came out right" in outcome.out, user_db.exists()) == (0, True, False), (
        outcome.out
    )


@pytest.mark.gpu
def test_it_describes_the_gpu_and_runs_on_it(convtune):
    rows = {row["check"]: row for row in convtune("doctor", "--json").rows}
    assert {rows[name]["status"] for name in ("driver", "nvrtc", "cublaslt", "trial")} == {"ok"}, rows
    assert all(driver.probe_device(0).name in rows[name]["detail"] for name in ("gpu 0", "trial"))


def test_it_names_a_bad_database_cache_and_setting(findings, tmp_path, user_db, monkeypatch):
    user_db.write_text("not a database")
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(user_db / "cache"))
    found = findings()
    assert found["database"].startswith(f"error: database {user_db}")
    assert found["cache"].startswith(f"error: the folder {user_db / 'cache'} cannot be made")
    assert findings("--db", tmp_path)["database"].endswith("not a regular file")
    monkeypatch.setenv("CONVTUNE_FIND_MODE", "quick")
    assert findings()["settings"].startswith("error: CONVTUNE_FIND_MODE must be one of")


def test_a_read_only_deployment_is_no_error(findings, user_db, monkeypatch):
    Database(user_db).prepare()
    monkeypatch.setenv("CONVTUNE_CACHE_DIR", str(user_db.parent))
    monkeypatch.setattr(os, "access", lambda path, mode: False)  # root may write anywhere
    found = findings()
    assert all(
        found[name].startswith("note") and "read-only" in found[name] for name in ("database", "cache")
    )


def test_it_names_a_plug_in_that_is_left_out(findings, tmp_path, monkeypatch):
    assert findings()["plug-ins"].startswith("ok")
    (metadata := tmp_path / "broken-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[convtune.solvers]\nbroken = missing_module:Solver\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert findings()["plug-ins"].startswith("error: broken (missing_module:Solver) is left out: No module")


def test_it_says_whether_the_c_library_is_there(findings, monkeypatch):
    monkeypatch.setattr(doctor, "_torch", lambda: "")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    assert findings()["c library"] == "ok: built"
    monkeypatch.setattr(doctor.native, "library", lambda: None)
    assert findings()["c library"].startswith("note: not built")


def test_a_missing_cuda_extra_is_an_error_only_beside_a_driver(findings, monkeypatch):
    monkeypatch.setitem(sys.modules, "nvmath.bindings", None)
    monkeypatch.setattr(doctor, "_has_driver", lambda: False)
    assert findings()["cublaslt"].startswith("note")
    monkeypatch.setattr(doctor, "_has_driver", lambda: True)
    assert findings()["cublaslt"].endswith("install convtune's cuda12 or cuda13 extra")


@pytest.mark.parametrize(
    ("gpu", "driver_cuda", "nvrtc", "check", "start", "words"),
    [
        ("h100", (12, 8), (12, 8), "gpu 0", "ok", "sm_90a, 132 SMs"),
        ("h100", (12, 2), (12, 8), "gpu 0", "note", "early launches need"),
        ("t4", (13, 0), (13, 0), "gpu 0", "note", "need sm_80; no tuned records"),
        ("h100", (12, 8), (13, 0), "nvrtc", "error", "cannot load CUDA 13 kernels"),
        ("h100", (12, 8), (12, 4), "nvrtc", "error", "needs 12.6 or later"),
        ("h100", (11, 8), (12, 8), "driver", "error", "CUDA 11.8 is too old"),
    ],
)
def test_other_machines(findings, monkeypatch, gpu, driver_cuda, nvrtc, check, start, words):
    pytest.importorskip("cuda.bindings.nvrtc")
    for module in (doctor, driver):
        monkeypatch.setattr(module, "probe_device", lambda ordinal: NAMED_DEVICES[gpu])
        monkeypatch.setattr(module, "driver_version", lambda: driver_cuda)
    monkeypatch.setattr(doctor, "gpu_count", lambda: 1)
    monkeypatch.setattr(doctor, "_has_driver", lambda: True)
    monkeypatch.setattr(doctor, "nvrtc_target", compiler.nvrtc_target.__wrapped__)
    monkeypatch.setattr(compiler, "_nvrtc_release", lambda: nvrtc)
    found = findings()[check]
    assert found.startswith(start) and words in found
