import io
import json
import math
import sys

import pytest

KEY = "fwd-fp16-NHWC-n64-c256-k256-g1-i14x14-f3x3-p1x1-s1x1-d1x1"


def row(time_us=100, name="layer", **others):
    return {"name": name, "time_us": time_us, "correct": True, **others}


@pytest.fixture
def compare(convtune, tmp_path):
    """Each side is a list of rows, or a file's bytes."""

    def run(old, new, *options):
        for name, rows in (("old.jsonl", old), ("new.jsonl", new)):
            data = (
                rows
                if isinstance(rows, bytes)
                else "".join(json.dumps(each) + "\n" for each in rows).encode()
            )
            (tmp_path / name).write_bytes(data)
        return convtune("compare", tmp_path / "old.jsonl", tmp_path / "new.jsonl", *options)

    return run


@pytest.mark.parametrize(
    ("old", "new", "verdict", "change"),
    [
        (row(), row(102), "ok", -2 / 102),
        (row(97), row(100), "ok", -0.03),
        (row(), row(104), "slower", -4 / 104),
        (row(), row(80), "faster", 0.25),
        (row(noise=0.06), row(110, noise=0.05), "ok", -1 / 11),
        (row(noise=0.04), row(110, noise=0.05), "slower", -1 / 11),
        (row(noise=0.3), row(80), "ok", 0.25),
        (row(noise=1.5), row(1000), "slower", -0.9),
        (row(), row(1, correct=False), "failed", None),
        *((row(), row(no_time), "failed", None) for no_time in (None, 0, -1, math.nan, math.inf)),
        (row(), {"name": "layer"}, "failed", None),
        (row(1, correct=False), row(), "ok", None),
    ],
)
def test_verdicts(compare, old, new, verdict, change):
    outcome = compare([old], [new], "--json")
    (judged,) = outcome.rows
    assert (judged["verdict"], judged["change"]) == (verdict, pytest.approx(change))
    assert outcome.status == (verdict in ("slower", "failed"))


def test_the_threshold_is_an_option(compare):
    statuses = [compare([row()], [row(110)], "--threshold", percent).status for percent in (5, 10, -1, "nan")]
    assert statuses == [1, 0, 2, 2]


def test_rows_are_matched_by_name_and_a_lost_one_fails(compare):
    outcome = compare(
        [row(1, "a"), row(2, "b"), row(3, "lost")], [row(2, "b"), row(1, "added"), row(1, "a")], "--json"
    )
    assert [(each["name"], each["verdict"]) for each in outcome.rows] == [
        ("a", "ok"),
        ("b", "ok"),
        ("lost", "failed"),
        ("added", "ok"),
    ]


def test_the_table_gives_rates_and_ends_with_the_decision(compare):
    old = [row(100, KEY), row(8000, "resnet50", images_per_s=8000)]
    new = [row(50, KEY), row(10_000, "resnet50", images_per_s=6400)]
    _, layer, model, closing = (" ".join(line.split()) for line in compare(old, new).out.splitlines())
    assert layer == f"{KEY} 148 TFLOP/s 296 TFLOP/s +100.0% faster -"
    assert model == "resnet50 8,000.0 images/s 6,400.0 images/s -20.0% slower -"
    assert closing == "Do not merge: 1 slower, 1 faster."
    assert compare(old, old).out.endswith("OK to merge: 2 ok.\n")


def test_a_name_stays_text_in_markdown(compare):
    rows = [row(name="a|b\n<img src=x> [c](d)")]
    lines = compare(rows, rows, "--markdown").out.splitlines()
    assert lines[2].startswith(r"| a\|b\\n\<img src=x\> \[c\](d) | 10,000.0 calls/s |")
    assert lines[3:] == ["", "**OK to merge: 1 ok.**"]


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_encodings_and_line_ends_make_no_difference(compare, encoding, end):
    lines = ["", json.dumps(row(name="é"), ensure_ascii=False), " ", json.dumps(row())]
    saved = end.join(lines).encode(encoding)
    assert compare([row(name="é")], saved, "--json").rows[0]["change"] == 0


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (b"", "no rows"),
        (b"problem  solver  check\n", "line 1: not JSON Lines"),
        (b"[" * 100_000, "line 1: not JSON Lines"),
        ([row(), {"key": "from tune"}], "line 2: expected a row"),
        ([row(), row()], "line 2: a second row"),
        ([row("12")], "time_us must be a number"),
        ([row(correct="false")], "correct must be true or false"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_line(compare, new, cause):
    outcome = compare([row()], new)
    assert (outcome.status, outcome.out) == (2, "")
    assert "new.jsonl" in outcome.err and cause in outcome.err


def test_files_from_different_devices_get_a_note(compare):
    assert "different devices: A and B" in compare([row(device="A")], [row(device="B")]).err


def test_the_total_weighs_both_files_by_the_new_counts(compare):
    old = [row(200, "a", count=1), row(100, "b"), row(1, "lost", count=5)]
    outcome = compare(old, [row(50, "a", count=9), row(150, "b"), row(7, "added", count=2)])
    assert "Total, weighted by the counts: 1.90 ms -> 600.00 us, +216.7% in rate." in outcome.out


def test_a_name_is_escaped_where_the_locale_lacks_its_letters(compare, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout := io.TextIOWrapper(io.BytesIO(), "ascii"))
        assert compare([row(name="é")], [row(name="é")]).status == 0
    assert rb"\xe9" in stdout.buffer.getvalue()
