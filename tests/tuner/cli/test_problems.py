"""`problems` and `solvers`, and what all commands share."""

import json
import shlex
import subprocess
import sys

import pytest

from solvers.registry import all_solvers
from tuner.cli.output import print_json
from tuner.workloads import suite_names

LINE = "conv -n 8 -c 16 -H 14 -W 12 -k 32 -y 3 -x 1 -p 1 -u 2"
KEY = "fwd-fp32-NCHW-n8-c16-k32-g1-i14x12-f3x1-p1x0-s2x1-d1x1"
PROGRAM = [sys.executable, "-m", "tuner"]


def test_a_row_holds_the_contract_s_fields(convtune):
    (row,) = convtune("problems", f"{LINE} -F 1", KEY, "--json").rows
    expected = dict(key=KEY, count=2, direction="fwd", dtype="fp32", layout="NCHW", n=8, c=16, k=32, groups=1)
    expected |= dict(input=[14, 12], filter=[3, 1], pad=[1, 0], stride=[2, 1], dilation=[1, 1])
    assert row.items() >= expected.items()


@pytest.mark.parametrize("with_keys", [True, False])
def test_json_output_reads_back(convtune, tmp_path, with_keys):
    odd = f"{KEY}-o8x12-bias-silu-tf32-deterministic-align4"
    rows = convtune("problems", *suite_names(), "demo", odd, "--json").rows
    saved = [{name: value for name, value in row.items() if with_keys or name != "key"} for row in rows]
    (tmp_path / "saved").write_text("\n".join(map(json.dumps, saved)))
    assert convtune("problems", tmp_path / "saved", "--json").rows == rows


@pytest.mark.parametrize("suite", suite_names())
def test_a_suite_reads_cleanly(convtune, suite):
    outcome = convtune("problems", suite)
    assert (outcome.status, outcome.err) == (0, "")
    assert len(outcome.out.splitlines()) > 5


def test_what_costs_most_comes_first(convtune):
    sources = [KEY.replace("n8", f"n{n}") for n in (16, 64, 8, 8, 8)]
    assert [row["n"] for row in convtune("problems", *sources, "--json").rows] == [64, 8, 16]


def test_fused_and_tf32_change_the_keys(convtune):
    outcome = convtune("problems", LINE, KEY, "--fused", "relu, bias,residual", "--tf32", "--json")
    assert [(row["key"], row["count"]) for row in outcome.rows] == [(f"{KEY}-bias-residual-relu-tf32", 2)]
    assert "left out 2 backward" in outcome.err


def test_bad_lines_give_status_2_after_the_others_have_run(convtune, tmp_path):
    (tmp_path / "log").write_text(f"{KEY}\n{LINE} -g 7\nMIOpenDriver pool -n 1\nMIOpenDriver pool -n 2\n")
    outcome = convtune("problems", tmp_path / "log", "--json")
    assert (outcome.status, [row["key"] for row in outcome.rows]) == (2, [KEY])
    assert f"{tmp_path / 'log'}:2: groups (7)" in outcome.err
    assert outcome.err.count("skipped 2 pool") == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["problems"], "give a WORKLOAD"),
        (["problems", "resnet50"], "did you mean resnet50-n"),
        (["problems", "missing\x1b[2J.txt"], "missing\\x1b[2J.txt: no such file"),
        (["problems", "."], "Is a directory"),
        (["problems", "conv"], "in quotes"),
        (["tune", *LINE.split()], "in quotes"),
        (["problems", "/dev/null"], "no convolutions or norms"),
        (["problems", "/dev/zero"], "longer than"),
        (["problems", KEY[:-1]], "not a problem key"),
        (["problems", KEY, "--fused", "relu,gelu"], "--fused takes"),
        (["problems", f"{LINE} -F 2", "--fused", "bias"], "needs forward convolutions"),
        (["problems", KEY, "--unheard-of"], "--unheard-of"),
        (["solvers", KEY, "--device", "tpu"], "unknown device 'tpu'"),
        (["solvers", KEY, "--device", "99"], "no GPU 99"),
    ],
)
def test_bad_input_gives_status_2_and_its_cause(convtune, arguments, words):
    outcome = convtune(*arguments, "--json")
    assert (outcome.status, outcome.out) == (2, "")
    assert words in outcome.err


def test_a_missing_library_names_its_extra(convtune, monkeypatch, tmp_path):
    (tmp_path / "net.onnx").touch()
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "tuner.workloads.models", raising=False)
    outcome = convtune("problems", tmp_path / "net.onnx")
    assert outcome.status == 1
    assert "install convtune's onnx extra" in outcome.err


def test_a_folder_does_not_hide_a_suite(convtune, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "unet").mkdir()
    assert convtune("problems", "unet").status == 0


@pytest.mark.parametrize("device", ["cpu", "h100", "a100"])
def test_every_solver_applies_with_configs_or_says_why_not(convtune, device):
    rows = convtune("solvers", KEY, "--device", device, "--json").rows
    assert [row["solver"] for row in rows] == list(all_solvers())
    assert all(row["applicable"] == (row["configs"] > 0) == (not row["reason"]) for row in rows)
    verdicts = {row["solver"]: row for row in rows}
    assert verdicts["direct"]["applicable"]
    assert verdicts["gemm-rewrite"]["reason"] in convtune("solvers", KEY, "--device", device).out


def test_json_has_no_nan(capsys):
    print_json({"error": float("nan"), "time_us": float("inf"), "change": 0.5})
    assert capsys.readouterr().out == '{"error": null, "time_us": null, "change": 0.5}\n'


def test_stdin_is_read_and_a_closed_pipe_is_quiet(pytestconfig):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        [*PROGRAM, "problems", "-"], cwd=pytestconfig.rootpath, text=True, **pipes
    ) as process:
        process.stdin.write("".join(f"{LINE} -n {n}\n" for n in range(1, 1000)))
        process.stdin.close()
        assert process.stdout.readline().startswith("count")
        process.stdout.close()
        assert process.stderr.read() == ""


@pytest.mark.parametrize(
    ("command", "status", "complaint"),
    [
        ("problems demo >&-", 0, ""),
        ("problems - <&-", 2, "no convolutions or norms"),
        ("problems x 2>&-", 2, ""),
    ],
)
def test_a_stream_that_is_closed_from_the_start_is_empty(pytestconfig, command, status, complaint):
    line = f"{shlex.join(PROGRAM)} {command}"
    done = subprocess.run(line, shell=True, cwd=pytestconfig.rootpath, text=True, capture_output=True)
    assert (done.returncode, done.stdout, bool(done.stderr)) == (status, "", bool(complaint))
    assert complaint in done.stderr


@pytest.mark.parametrize("shape", ["1x3x8x8", "x=", "x=1x0x8", "x=1xNx8", "x=1x3x8x8"])
def test_a_shape_that_is_malformed_or_for_no_input_is_refused(convtune, shape):
    outcome = convtune("problems", "demo", "--shape", shape)
    assert (outcome.status, "--shape" in outcome.err) == (2, True)


def test_fused_takes_a_scale_and_the_later_activations():
    output = subprocess.check_output([*PROGRAM, "problems", KEY, "--fused", "scale,bias,hardswish", "--json"])
    assert json.loads(output)["key"] == f"{KEY}-bias-scale-hardswish"
