"""Every command takes norms beside convolutions."""

import pytest

CONV = "fwd-fp32-NCHW-n1-c8-k8-g1-i8x8-f3x3-p1x1-s1x1-d1x1"
NORM = "norm-fwd-fp32-NCHW-group-n2-c8-g2-i16-weight-bias"
CPU = "--device", "cpu"


def test_a_workload_can_keep_to_one_operation(convtune):
    for operation, key in (("conv", CONV), ("norm", NORM)):
        result = convtune("problems", CONV, NORM, "--operation", operation)
        assert [line.split()[-1] for line in result.out.splitlines()[1:]] == [
            key
        ] and "skipped 1" in result.err
    assert convtune("problems", CONV, "--operation", "pool").status == 2


def test_a_norm_goes_the_whole_way(convtune, tmp_path):
    pytest.importorskip("matplotlib")
    assert "norm-numpy" in convtune("solvers", NORM, *CPU).out
    assert convtune("tune", NORM, *CPU, "--json").rows[0]["status"] == "tuned"
    assert convtune("find", NORM, *CPU, "--json").rows[0]["source"] == "user"
    assert convtune("driver", NORM, "--tf32", *CPU).status == 0
    bench = convtune("bench", NORM, NORM, *CPU, "--repeats", 1, "--json")
    assert [(row["name"], row["count"], row["correct"]) for row in bench.rows] == [(NORM, 2, True)]
    (tmp_path / "bench.jsonl").write_text(bench.out)
    assert convtune("report", "--bench", tmp_path / "bench.jsonl", "-o", tmp_path / "page.html").status == 0
    assert ">norm-fwd<" in (tmp_path / "page.html").read_text()
    assert convtune("db", "check").status == 0


def test_a_norm_compiles_without_a_gpu(convtune):
    pytest.importorskip("cuda.bindings.nvrtc")
    assert convtune("compile", NORM, "--device", "a100", "--json").rows[0]["kernels"] > 0
