"""The script behind the 8-bit figures, on one small layer."""

from perfdb.text import parse_entries
from scripts.benchmarks import quantised

LAYER = "NHWC-n1-c128-k128-g1-i4x4-f1x1-p0x0-s1x1-d1x1"


def test_both_types_are_timed_and_their_winners_written(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(quantised, "callers_ordinal", lambda: None)
    (tmp_path / "layers.txt").write_text(f"fwd-bf16-{LAYER}\nbwd-data-bf16-{LAYER}\n")
    arguments = [str(tmp_path / "layers.txt"), "--trials", "2", "--records", str(tmp_path / "winners.jsonl")]
    assert quantised.main(arguments) == 0
    assert capsys.readouterr().out.count("geomean") == 4
    entries = parse_entries((tmp_path / "winners.jsonl").read_text().splitlines())
    assert {entry.key for entry in entries} == {
        f"fwd-{each}-{LAYER}-scale-out{each}" for each in ("fp8", "int8")
    }
