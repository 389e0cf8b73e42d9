"""The scripts behind the shipped records, on a small network."""

import itertools
import json

import pytest
from torch import nn

from scripts.benchmarks import draw_layers, prediction_quality
from scripts.records import networks, rebuild_records
from scripts.records.spread import spread
from solvers import Problem

ONE_CASE = ["--networks", "small", "--modes", "inference-1", "--layouts", "NHWC"]


@pytest.fixture(autouse=True)
def small_network(monkeypatch):
    def untrained(name):
        layers = (
            nn.Conv2d(3, 8, 3),
            nn.BatchNorm2d(8),
            nn.ReLU(),
            nn.Conv2d(8, 8, 1),
            nn.Flatten(),
            nn.Dropout(),
        )
        return nn.Sequential(*layers)

    monkeypatch.setattr(networks, "untrained", untrained)
    monkeypatch.setattr(networks, "IMAGE_SIZE", 6)


def printed(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def test_the_spread_repeats_and_has_every_type_layout_and_direction():
    drawn = list(itertools.islice(spread(), rebuild_records.SPREAD_PROBLEMS))
    assert drawn[:50] == list(itertools.islice(spread(), 50))
    kinds = {(each.dtype, each.tf32, each.channels_last, each.direction) for each in drawn}
    assert len(kinds) == 3 * 2 * 3 + 2  # int8 is forward only


def test_records_are_rebuilt_resumed_and_left_out(tmp_path, capsys, monkeypatch):
    small = Problem(n=1, c=4, k=4, input=(5, 5), filter=(3, 3))
    monkeypatch.setattr(rebuild_records, "spread", lambda: itertools.repeat(small))
    common = [
        *ONE_CASE,
        "--suites",
        "--families",
        "--spread",
        "1",
        "--trials",
        "2",
        "--without-torch",
        "--output",
        str(tmp_path / "out.jsonl"),
    ]
    runs = ("first.db", "tuned"), ("second.db", "cached"), ("third.db", "tuned", "--afresh")
    for name, status, *flags in runs:
        assert rebuild_records.main([*common, *flags, "--db", str(tmp_path / name)]) == 0
        rows = printed(capsys)
        assert [row["status"] for row in rows] == [status] * 7
        assert sum("-bf16-" in row["key"] for row in rows) == 2 == sum("-tf32" in row["key"] for row in rows)
    prediction_quality.main([*ONE_CASE, "--db", str(tmp_path / "second.db")])
    *problems, summary = printed(capsys)
    assert len(problems) == summary["problems"] == 4 and summary["failed"] == 0


def test_a_draw_repeats_and_leaves_out_what_ships(capsys):
    keys = [f"fwd-fp16-NHWC-n3-c{c}-k8-g1-i9x9-f3x3-p1x1-s1x1-d1x1" for c in range(1, 21)]
    draws = []
    for workloads, seed in (keys, "0"), (["resnet50-batch1", *keys], "1"), (keys[::-1], "0"):
        draw_layers.main([*workloads, "--count", "8", "--seed", seed])
        draws.append([row["key"] for row in printed(capsys)])
        assert len(set(draws[-1]) & set(keys)) == 8
    assert draws[0] == draws[2] != draws[1]
    with pytest.raises(SystemExit):
        draw_layers.main([*keys, "--count", "21"])
    assert "only 20" in capsys.readouterr().err
