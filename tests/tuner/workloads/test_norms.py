"""Norms as commands, keys and rows."""

import csv
import io
import json

import pytest

LINE = "./bin/MIOpenDriver bnorm -n 8 -c 16 -H 14 -W 12 -m 1"
SHAPE = "batch-n8-c16-i168"
KEY = f"norm-fwd-fp32-NCHW-{SHAPE}-weight-bias"
CONV = "fwd-fp32-NCHW-n8-c16-k32-g1-i14x14-f3x3-p0x0-s1x1-d1x1"


@pytest.mark.parametrize(
    ("content", "key"),
    [
        (f"MIOpen: Command [LogCmdBNorm] {LINE} -I 0 --forw 1 -b 0 -r 1 -s 1", f"{KEY}-running"),
        (f"{LINE} \\\n --forw 0 -b 1 -s 1", f"norm-bwd-fp32-NCHW-{SHAPE}-weight-gradients"),
        (f"{LINE} -b 1 --layout NHWC", f"norm-bwd-fp32-NHWC-{SHAPE}-weight-gradients"),
        (f"{LINE} --forw 2 -t", f"norm-fwd-fp32-NCHW-{SHAPE}-eval-weight-bias-running"),
        (f"{LINE} -f 3 -x 0 -y 0 -z 0", f"{KEY}-relu"),
        (f"{LINE} -D 2 -m 0", "norm-fwd-fp32-NCHW-batch-n8-c5376-i1-weight-bias"),
        (LINE.replace("bnorm", "bnormbfp16"), KEY.replace("fp32", "bf16")),
        (LINE[19:].replace("bnorm", "bnormfp16fp32"), KEY.replace("fp32", "fp16") + "-paramfp16"),
        (f"[12:00] slowest: {KEY}, again", KEY),
        ("kind,n,c,pixels,weight,bias\nbatch,8,16,14x12,yes,yes", KEY),
        ("kind,n,c,pixels,direction\ninstance,8,16,168,backward", "norm-bwd-fp32-NCHW-group-n8-c16-g16-i168"),
        ('n,c,groups,pixels\n8,16,4,"3,136"', "norm-fwd-fp32-NCHW-group-n8-c16-g4-i3136"),
        ("# pooling only\nMIOpenDriver pool -n 1\nn,c,pixels\n8,16,168", f"norm-fwd-fp32-NCHW-{SHAPE}"),
        ("kind,n,c,k,input,filter,weight\ndense,8,16,32,14,3,0.4", CONV),
    ],
)
def test_forms(read, content, key):
    counts, workload = read(content)
    assert (counts, workload.errors) == ({key: 1}, [])


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (LINE.replace("bnorm", "bnormint8"), "not 'bnormint8'"),
        (LINE[19:].replace("bnorm", "bnormbf16"), "not 'bnormbf16'"),
        ("MIOpenDriver bnorm ", "no shape flag"),
        (f"{LINE} -k 4", "unknown flag '-k'"),
        (f"{LINE} --forw 3", "--forw 3 is not supported"),
        (f"{LINE} -f 1", "-f 1 is not supported"),
        (f"{LINE} -H -2 -W -2", "-H must be at least 1"),
        (f"{LINE} -L CHWN", "layout"),
        (f"{LINE} --forw 0\n-b 1 -r 1", "goes on in the next line"),
        (LINE[19:].replace("-", "?"), "a layer's flags"),
        (KEY.replace("fp32", "int8"), "not a norm's key"),
        (KEY.replace("fwd", "forward"), "not a norm's key"),
        (KEY.replace("-", "_"), "looks like a key"),
        (json.dumps({"key": KEY, "pixels": 9}), "disagree"),
        (json.dumps({"kind": "group", "n": 8, "c": 16, "pixels": 9}), "groups is missing"),
        (json.dumps({"kind": "batch", "n": 8, "c": 16, "groups": 4, "pixels": 9}), "groups is given"),
        (json.dumps({"kind": "layer", "n": 8, "c": 16, "pixels": 9}), "kind must be one of"),
    ],
)
def test_a_bad_line_is_reported_with_its_cause(read, line, words):
    counts, workload = read(f"{CONV}\n{line}\n{CONV}\n")
    (error,) = workload.errors
    assert (counts, error.startswith("in:2: "), words in error) == ({CONV: 2}, True, True)


@pytest.mark.parametrize("left_out", ["key", "nothing"])
def test_listed_rows_read_back_as_json_and_as_csv(convtune, read, left_out):
    group = "norm-bwd-bf16-NHWC-group-n2-c8-g4-i9-weight-residual-relu-gradients-parambf16-statbf16-align4"
    listed = convtune("problems", KEY, KEY, group, f"{LINE} -F 2", CONV, "--json").rows
    rows = [{name: value for name, value in row.items() if name != left_out} for row in listed]
    writer = csv.DictWriter(table := io.StringIO(), list({name: None for row in rows for name in row}))
    writer.writeheader()
    writer.writerows(rows)
    for content in ("\n".join(map(json.dumps, rows)), table.getvalue()):
        counts, workload = read(content)
        assert counts == {row["key"]: row["count"] for row in listed}
        assert not (workload.errors or workload.notes)


def test_tf32_and_fused_are_for_convolutions(convtune):
    assert [row["key"] for row in convtune("problems", KEY, "--tf32", "--json").rows] == [KEY]
    fused = convtune("problems", KEY, CONV, "--fused", "relu", "--json")
    assert ([row["key"] for row in fused.rows], "left out 1" in fused.err) == ([f"{CONV}-relu"], True)
