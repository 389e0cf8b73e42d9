import pytest

from tests.perfdb.rows import KEY, trial
from tuner import settings
from tuner.reports.benchmark import summarise

POINTWISE = "fwd-fp32-NCHW-n1-c8-k8-g1-i8x8-f1x1-p0x0-s1x1-d1x1"


def test_bench_times_the_tuned_choice_and_stores_nothing(convtune, user_db, tmp_path):
    (tuned,) = convtune("tune", KEY, "--device", "cpu", "--json").rows
    before = user_db.read_bytes()
    outcome = convtune("bench", KEY, POINTWISE, "--device", "cpu", "--repeats", 2, "--json")
    rows = {row["name"]: row for row in outcome.rows}
    assert [rows[KEY][name] for name in ("solver", "config", "source")] == [
        tuned["solver"],
        tuned["config"],
        "user",
    ]
    assert rows[POINTWISE]["source"] == "predicted"
    assert all(row["correct"] and row["time_us"] > 0 and row["noise"] >= 0 for row in rows.values())
    assert (outcome.status, user_db.read_bytes()) == (0, before)
    (tmp_path / "bench.jsonl").write_text(outcome.out)
    assert convtune("compare", tmp_path / "bench.jsonl", tmp_path / "bench.jsonl").status == 0


def test_a_problem_that_cannot_run_fails_alone(convtune):
    with settings.options(only_solver="gemm-rewrite"):
        outcome = convtune("bench", KEY, POINTWISE, "--device", "cpu", "--repeats", 1, "--json")
    assert {row["name"]: row["correct"] for row in outcome.rows} == {KEY: False, POINTWISE: True}
    assert outcome.status == 1 and KEY in outcome.err


def test_the_table_shows_pytorch_beside_the_choice(convtune):
    pytest.importorskip("torch")
    outcome = convtune("bench", KEY, "--device", "cpu", "--repeats", 1, "--torch")
    header, line = outcome.out.splitlines()
    assert header.endswith("PyTorch (us)  speed-up") and line.endswith("x") and "geomean" in outcome.err


def test_a_row_has_the_median_and_the_furthest_repeat():
    row = summarise([trial(time_us=time_us) for time_us in (12, 9, 10)])
    assert (row["time_us"], row["noise"]) == (10, pytest.approx(0.2))
    assert summarise([trial()])["noise"] is None


def test_one_disturbed_repeat_does_not_swamp_the_noise():
    assert summarise([trial(time_us=us) for us in (99, 100, 100, 101, 5000)])["noise"] == pytest.approx(0.04)


def test_one_wrong_repeat_fails_the_row():
    assert summarise([trial(), trial(outcome="wrong", error=0.5, detail="off")]) == {
        "error": 0.5,
        "detail": "wrong: off",
    }


@pytest.mark.gpu
def test_bench_on_a_gpu(convtune):
    key = "fwd-fp16-NHWC-n8-c64-k64-g1-i28x28-f3x3-p1x1-s1x1-d1x1"
    outcome = convtune("bench", key, "--repeats", 2, "--no-torch", "--json")
    (row,) = outcome.rows
    assert outcome.status == 0 and row["correct"] and row["time_us"] > 0 and row["device"] != "cpu", outcome
