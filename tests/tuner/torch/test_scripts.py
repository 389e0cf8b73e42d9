"""The scripts behind the shipped records, on a small network."""

import itertools
import json

import pytest
from torch import nn

from scripts.benchmarks import prediction_quality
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
        "--spread",
        "1",
        "--trials",
        "2",
        "--without-torch",
        "--output",
        str(tmp_path / "out.jsonl"),
    ]
    for name, status in (("first.db", "tuned"), ("second.db", "cached")):
        assert rebuild_records.main([*common, "--db", str(tmp_path / name)]) == 0
        assert [row["status"] for row in printed(capsys)] == [status] * 3
    prediction_quality.main([*ONE_CASE, "--db", str(tmp_path / "second.db")])
    *problems, summary = printed(capsys)
    assert len(problems) == summary["problems"] == 2 and summary["failed"] == 0
