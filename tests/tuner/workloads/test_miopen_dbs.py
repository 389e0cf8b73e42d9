"""The perf-db, whose keys differ from the find-db's."""

import bz2
import contextlib
import json
import sqlite3

import pytest

COLUMNS = """spatial_dim in_channels in_h in_w in_d fil_h fil_w fil_d out_channels batchsize pad_h pad_w pad_d
conv_stride_h conv_stride_w conv_stride_d dilation_h dilation_w dilation_d bias group_count layout data_type
direction""".split()  # noqa: SIM905
RECORDS = {
    "2x16x14x12x1x3x1x1x32x8x1x0x0x2x1x0x1x1x0x0x4xNHWCxFP16xF": (
        "fwd-fp16-NHWC-n8-c16-k32-g4-i14x12-f3x1-p1x0-s2x1-d1x1"
    ),
    "2x32x7x12x1x3x1x1x16x8x1x0x0x2x1x0x1x1x0x0x1xNCHWxFP32xB": (
        "bwd-data-fp32-NCHW-n8-c16-k32-g1-i14x12-f3x1-p1x0-s2x1-d1x1"
    ),
    "3x6x4x4x2x2x3x1x5x7x0x1x0x1x1x1x2x1x1x0x1xNCDHWxBF16xW": (
        "bwd-weights-bf16-NCDHW-n7-c5-k6-g1-i2x6x4-f1x2x3-p0x0x1-s1x1x1-d1x2x1"
    ),
}
NORM = "2x8x16x14x12x1x1x1x0xNHWCxTrnxFP16x1"


def test_text_records_are_read(read):
    counts, workload = read("".join(f"{key}=Solver:1,2;Other:Kernel<64, 4>\n" for key in (*RECORDS, NORM)))
    assert list(counts) == [*RECORDS.values(), "norm-fwd-fp16-NHWC-batch-n8-c16-i168-weight-bias-running"]
    assert [("strided" in note, place) for note, place in workload.notes.items()] == [(True, "in:2")]


@pytest.mark.parametrize(("journal", "saved"), [("WAL", bytes), ("DELETE", bz2.compress)])
def test_sqlite_rows_are_read(read, tmp_path, journal, saved):
    rows = [key.split("x") for key in RECORDS]
    with contextlib.closing(sqlite3.connect(tmp_path / "card.udb", isolation_level=None)) as connection:
        connection.execute(f"PRAGMA journal_mode = {journal}")
        connection.execute(f"CREATE TABLE config (id INTEGER PRIMARY KEY, {', '.join(COLUMNS)})")
        for row in (*rows, [*rows[0][:-2], "FP64", "F"]):
            connection.execute(f"INSERT INTO config VALUES (NULL{', ?' * len(row)})", row)
    counts, workload = read(saved((tmp_path / "card.udb").read_bytes()))
    assert list(counts) == list(RECORDS.values())
    assert workload.errors == ["in: row 4: the type FP64 is not supported"]


def test_keys_that_are_not_read_are_counted_or_reported(read):
    logged = "Returning an invoker for problem 16x14x14x3x3x32x14x14x8xNCHWxFP32x1x1x1x1x1x1x1xFxDefault"
    _, workload = read(f"{logged}\n{NORM}x7=Solver:1\n")
    assert workload.skipped == {"MIOpen log key": 1}
    assert "in:2" in workload.errors[0]


def test_the_advice_for_our_own_database_can_be_followed(convtune, read, tmp_path):
    key, path = "fwd-fp32-NCHW-n1-c2-k2-g1-i4x4-f1x1-p0x0-s1x1-d1x1", tmp_path / "own.db"
    convtune("tune", key, "--db", path, "--device", "cpu", "--trials", "1")
    assert "convtune db export --db" in convtune("problems", path).err
    counts, workload = read("\n".join(map(json.dumps, convtune("db", "export", "--db", path).rows)))
    assert (list(counts), workload.errors) == ([key], [])


def test_another_programs_database_is_named(read, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "other.db")) as connection:
        connection.execute("CREATE TABLE kern_db (id)")
    assert "not MIOpen's perf-db" in read((tmp_path / "other.db").read_bytes())[1].errors[0]
