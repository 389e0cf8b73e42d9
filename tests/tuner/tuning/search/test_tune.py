import dataclasses
import math
from types import SimpleNamespace

import pytest

import tuner
from perfdb import Database, Entry, Search
from solvers.device import named_device
from tests.tuner.planted import SMALL, Planted, behaviour_of, config, plant
from tuner.devices import device_at
from tuner.select.records import SHIPPED
from tuner.tuning.api import tune_for_call
from tuner.tuning.search.request import Effort, Request

CPU = ("--device", "cpu")
PADDED_1X1 = (
    "test_conv2d --half --input 8 16 14 14 --weights 32 16 1 1 --pads_strides_dilations 1 1 1 1 1 1"
    " --disable-forward --disable-backward-weights"
)


def stored(path, problem=SMALL, device="cpu"):
    return Database(path).read(device, problem.key)


@pytest.mark.parametrize("device", ["cpu", pytest.param("0", marks=pytest.mark.gpu)])
def test_a_sweep_outlives_planted_configs_and_none_of_them_wins(device, convtune, user_db, monkeypatch):
    plant(monkeypatch, Planted("idle", "fault", "hang", "right"))
    command = ("tune", SMALL, "--device", device, "--hang-timeout", 1.5, "--no-torch", "--json")
    first = convtune(*command)
    (row,) = first.rows
    assert (first.status, row["status"], row["config"], row["trials"]) == (0, "tuned", config("right"), 4)
    entry = stored(user_db, device=row["device"])
    outcomes = {behaviour_of(trial.config): trial.outcome for trial in entry.trials}
    assert outcomes == {"idle": "wrong", "fault": "fault", "hang": "hang", "right": "ok"}
    assert [record.config for record in entry.records] == [config("right")]
    assert convtune(*command, "--trials", 500).rows == [
        row | {"before_us": row["time_us"], "status": "cached", "trials": 0, "failed_trials": {}}
    ]


def test_a_finalist_that_goes_wrong_in_the_race_loses(user_db, monkeypatch):
    plant(monkeypatch, Planted("wrong-later", "slow"))
    (tuning,) = tuner.tune([SMALL], device="cpu")
    assert (behaviour_of(tuning.config), tuning.failed_trials) == ("slow", {"wrong": 1})


def test_a_problem_with_no_right_config_fails_and_the_rest_go_on(convtune, monkeypatch):
    plant(monkeypatch, Planted("unsteady"))
    result = convtune("tune", dataclasses.replace(SMALL, n=3, deterministic=True), SMALL, *CPU, "--json")
    assert (result.status, [row["status"] for row in result.rows]) == (1, ["failed", "tuned"])
    assert "run to run" in result.err


def test_a_second_run_times_nothing_and_a_larger_budget_continues(user_db, monkeypatch):
    plant(monkeypatch, Planted("right", copies=40))

    def run(**options):
        (tuning,) = tuner.tune([SMALL.key], device="cpu", **options)
        return tuning.status, tuning.trials, len(stored(user_db).trials)

    assert run(trials=3) == ("tuned", 3, 3)
    assert not stored(user_db).complete
    assert run(trials=3) == run(trials=2) == ("cached", 0, 3)
    assert run(trials=5) == ("tuned", 2, 5)
    assert run(trials=2, retune=True)[:2] == ("tuned", 2)


def test_a_new_solver_version_is_searched_again(user_db, monkeypatch):
    steady = Planted("slow", name="steady")
    plant(monkeypatch, steady, Planted("idle"))
    assert tuner.tune(SMALL, device="cpu")[0].solver == "steady"
    assert stored(user_db).complete
    plant(monkeypatch, steady, Planted("right", version=2))
    (tuning,) = tuner.tune(SMALL, device="cpu")
    assert (tuning.solver, tuning.trials) == ("planted", 1)


def test_a_narrowed_search_serves_calls_but_displaces_nothing(user_db, monkeypatch):
    plant(monkeypatch, Planted("right", name="quick"), Planted("slow", name="lean"))
    with tuner.options(workspace_limit=0):
        assert [tuner.tune(SMALL, device="cpu")[0].status for _ in range(2)] == ["tuned", "cached"]
        assert tuner.find(SMALL, "cpu")[0].source == "user"
    assert ([each.solver for each in stored(user_db).trials], stored(user_db).complete) == (["lean"], False)
    assert tuner.tune(SMALL, device="cpu")[0].solver == "quick"
    with tuner.options(only_solver="lean"):
        assert tuner.tune(SMALL, device="cpu", retune=True)[0].solver == "lean"
    assert tuner.find(SMALL, "cpu")[0].solver == "quick"


def test_a_time_limit_ends_the_search_and_a_run_without_one_continues(user_db, monkeypatch):
    plant(monkeypatch, Planted("right", copies=5))
    statuses = [tuner.tune(SMALL, device="cpu", time_limit=limit)[0] for limit in (1e-6, 1e-6, None)]
    assert [(each.status, each.trials > 0) for each in statuses] == [
        ("tuned", 1),
        ("cached", 0),
        ("tuned", 1),
    ]
    assert statuses[0].trials == 1


def test_a_time_limit_cuts_a_running_candidate_off_without_calling_it_hung(user_db, monkeypatch):
    plant(monkeypatch, Planted("right", "hang"))
    (tuning,) = tuner.tune(SMALL, device="cpu", time_limit=0.5)
    assert (behaviour_of(tuning.config), tuning.failed_trials) == ("right", {})
    assert not stored(user_db).complete


def test_normal_mode_times_every_solver_however_dear(monkeypatch):
    plant(
        monkeypatch,
        Planted("slow", copies=9, name="cheap"),
        Planted("idle", "right", name="dear", cost_us=1e7),
    )
    for _ in range(2):
        assert [each.solver for each in tune_for_call(SMALL, device_at(None), None, "normal")] == [
            "dear",
            "cheap",
        ]


def test_a_call_gets_its_answer_from_a_database_that_cannot_be_used(user_db):
    user_db.write_text("not a database" * 99)
    assert tune_for_call(SMALL, device_at(None), None, "hybrid")
    assert user_db.read_text() == "not a database" * 99


def test_tune_checks_the_database_before_it_times_anything(convtune, user_db, monkeypatch):
    plant(monkeypatch, Planted("hang"))
    user_db.write_text("not a database" * 99)
    result = convtune("tune", SMALL, *CPU)
    assert (result.status, result.out, str(user_db) in result.err) == (1, "", True)


def test_the_gain_is_over_what_calls_ran_before_the_sweep(user_db, monkeypatch):
    plant(monkeypatch, Planted("slow", "right"))
    problems = [SMALL, dataclasses.replace(SMALL, n=SMALL.n + 1)]
    ran = [tuner.find(problem, "cpu")[0].config for problem in problems]
    assert ran == [config("slow")] * 2
    for tuning in tuner.tune(problems, device="cpu"):
        (slow,) = (
            trial for trial in stored(user_db, tuning.problem).trials if trial.config == config("slow")
        )
        assert (tuning.config, tuning.before_us) == (config("right"), slow.time_us)
    (again,) = tuner.tune([SMALL], device="cpu", retune=True)
    assert again.before_us == again.time_us


def test_the_table_and_pytorchs_time(convtune, user_db):
    pytest.importorskip("torch")
    result = convtune("tune", SMALL, *CPU, "--torch")
    header, row = result.out.splitlines()
    assert " ".join(header.split()) == "problem status solver time (us) rate over before over PyTorch trials"
    assert "x over what calls ran before" in result.err and "x over PyTorch" in result.err
    assert row.split()[:2] == [SMALL.key, "tuned"] and "GB/s" in row
    assert stored(user_db).torch_us > 0


def test_pytorch_is_timed_by_default_on_a_gpu_where_it_is_installed(user_db, monkeypatch):
    pytest.importorskip("torch")
    gpu, efforts = named_device("a100"), [Effort(with_torch=wanted) for wanted in (None, False)]
    requests = [Request(SMALL, gpu, effort) for effort in efforts]
    job = requests[0].job(Entry(gpu.name, SMALL.key), SHIPPED)
    record = job.hints[0].trial("ok", time_us=5.0).as_record()
    versions = {solver.name: solver.version for solver in job.solvers}
    untimed = Entry(
        gpu.name, SMALL.key, (record,), (Search(solvers=versions, complete=True, trial_budget=48),)
    )
    assert [request.is_met_by(untimed) for request in requests] == [False, True]
    monkeypatch.setattr("tuner.tuning.search.request.find_spec", lambda name: None)
    assert requests[0].is_met_by(untimed)
    assert job._torch_us(SimpleNamespace(torch_us=lambda: 7.0), []) == 7.0


@pytest.mark.parametrize("device", ["cpu", pytest.param(0, marks=pytest.mark.gpu)])
def test_a_norm_is_tuned_beside_pytorch_and_its_neighbour_is_predicted(device):
    pytest.importorskip("torch")
    keys = [
        "norm-fwd-fp32-NHWC-batch-n8-c64-i196-weight-bias-running",
        "norm-bwd-bf16-NCHW-group-n4-c64-g32-i256-weight-bias-silu-gradients",
    ]
    for tuning in tuner.tune(keys, device=device, trials=12, torch=device == "cpu" or None):
        assert (tuning.status, tuning.failed_trials, tuning.torch_us > 0) == ("tuned", {}, True)
        near = tuner.find(dataclasses.replace(tuning.problem, n=7), device)[0]
        assert (near.source, near.solver.startswith("norm-")) == ("predicted", True)


def test_pytorchs_time_can_be_added_to_a_tuned_problem(user_db):
    pytest.importorskip("torch")
    problems = [SMALL, dataclasses.replace(SMALL, dtype="int8")]
    before, after = (tuner.tune(problems, device="cpu", torch=wanted) for wanted in (None, True))
    assert [(each.status, each.time_us) for each in after] == [("cached", each.time_us) for each in before]
    assert [bool(each.torch_us) for each in before + after] == [False, False, True, False]


@pytest.mark.parametrize(
    ("options", "error", "name"),
    [
        ({"trials": 0}, ValueError, "trials"),
        ({"trials": 2.5}, TypeError, "trials"),
        ({"time_limit": math.nan}, ValueError, "time_limit"),
        ({"time_limit": "3"}, TypeError, "time_limit"),
        ({"device": 99}, ValueError, "GPU 99"),
        ({"device": "abacus"}, ValueError, "abacus"),
        ({"problems": 3}, TypeError, "problems"),
        ({"problems": [3]}, TypeError, "problems"),
    ],
)
def test_a_bad_argument_is_named(options, error, name):
    with pytest.raises(error, match=name):
        tuner.tune(**{"problems": [SMALL]} | options)


def test_a_filter_that_leaves_nothing_says_why(convtune):
    with tuner.options(only_solver="gemm-rewrite"):
        result = convtune("tune", SMALL, *CPU, "--json")
    assert (result.status, result.rows[0]["status"]) == (1, "failed")
    assert "1x1" in result.err


@pytest.mark.parametrize("quoted", [False, True])
def test_driver_runs_each_direction_of_a_line(quoted, convtune):
    line = "MIOpenDriver convfp16 -n 2 -c 4 -H 6 -W 6 -k 4 -y 3 -x 3 -p 1 -q 1 -t 1 --in_layout NCHW -V 0"
    result = convtune("driver", *([line] if quoted else line.split()), *CPU, "--json")
    assert [row["key"].split("-fp16")[0] for row in result.rows] == ["fwd", "bwd-data", "bwd-weights"]
    assert result.status == 0 and all(row["time_us"] > 0 and row["error"] < 1e-3 for row in result.rows)


def test_driver_reads_a_line_as_a_workload_does(convtune):
    line = "conv -n 2 -c 4 -H 6 -W 6 -k 4 -F 1".replace("-", "\u2013")
    result = convtune("driver", *line.split(), *CPU, "--json")
    assert result.rows[0]["key"] == convtune("problems", line, "--json").rows[0]["key"]
    assert "defaults" in result.err


def test_driver_fails_on_a_wrong_result(convtune, monkeypatch):
    plant(monkeypatch, Planted("one-unwritten"))
    result = convtune("driver", SMALL, *CPU)
    assert (result.status, result.out.split()[-1]) == (1, "wrong")


@pytest.mark.gpu
def test_driver_runs_the_padded_1x1_case_on_v4r1(convtune):
    with tuner.options(find_mode="normal", only_solver="ConvHipImplicitGemmBwdDataV4R1Xdlops"):
        (row,) = convtune("driver", *PADDED_1X1.split(), "--json").rows
    assert row["solver"].startswith("igemm-v4r1-bwd-data")
    assert (row["outcome"], row["error"] < 1e-3) == ("ok", True)
