"""`convtune db`, as a user runs it."""

import gzip
import itertools
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from perfdb import Database, exchange
from perfdb.runtime import SHIPPED_FOLDER
from solvers.device import CPU
from solvers.problem import Problem
from solvers.registry import all_solvers
from tests.perfdb.rows import KEY, searched, times, trial


def real(solver, time_us, versions_ahead=0):
    """A trial that today's solver accepts."""
    installed = all_solvers()[solver]
    config = installed.default_config(Problem.from_key(KEY), CPU)
    return replace(trial(solver, time_us=time_us, version=installed.version + versions_ahead), config=config)


def stored(path, *entries):
    for entry in entries:
        Database(path).store(entry)
    return path


@pytest.fixture
def tuned(user_db):
    failed = replace(real("im2col-gemm", 1), outcome="wrong", detail="naïve\nsum")
    return stored(user_db, searched(real("direct", 9), failed), searched(real("direct", 2), device="cpu 2"))


def test_merge_ignores_order_and_repetition(convtune, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "ROWS_PER_TRANSACTION", 4)
    sources = [
        stored(tmp_path / "a.db", searched(real("direct", 9)), searched(trial(), key=KEY + "-bias")),
        stored(tmp_path / "b.db", searched(real("direct", 7), real("im2col-gemm", 8))),
        stored(tmp_path / "c.db", searched(real("direct", 1, versions_ahead=-1))),
    ]
    exports = set()
    for number, order in enumerate(itertools.permutations(sources)):
        merged = tmp_path / f"merged{number}.db"
        assert convtune("db", "merge", *order, "--db", merged, "--json").rows == [{"read": 2, "changed": 2}]
        assert convtune("db", "merge", *order, merged, "--db", merged, "--json").rows[0]["changed"] == 0
        exports.add(convtune("db", "export", "--db", merged).out)
    assert len(exports) == 1
    versions = {name: solver.version for name, solver in all_solvers().items()}
    assert [each.time_us for each in Database(merged).read("cpu", KEY).current_records(versions)] == [7, 8]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: "\n".join(sorted(text.splitlines() * 2, key=lambda line: line[::-1])).encode(),
    ],
    ids=["plain", "windows", "powershell", "shuffled"],
)
def test_an_export_is_sorted_and_merges_back(convtune, tuned, tmp_path, saved):
    text = convtune("db", "export").out
    assert text.splitlines() == sorted(text.splitlines())
    (tmp_path / "records.txt").write_bytes(saved(text))
    assert convtune("db", "merge", tmp_path / "records.txt", "--db", tmp_path / "copy.db").status == 0
    assert list(Database(tmp_path / "copy.db").entries()) == list(Database(tuned).entries())


def test_an_export_can_be_piped_into_merge(convtune, tuned, tmp_path):
    command = [sys.executable, "-m", "tuner", "db", "merge", "-", "--db", tmp_path / "copy.db"]
    subprocess.run(command, input=convtune("db", "export").out, text=True, check=True)
    assert times(Database(tmp_path / "copy.db").read("cpu", KEY)) == [9]


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[:-20], "line 8: not JSON"),
        (lambda text: text + "<<<<<<< HEAD\n", "line 9: not JSON"),
        (lambda text: text.replace('"time_us":9.0', '"time_us":-9'), "time_us"),
        (lambda text: text.replace('"solver":', '"solve":'), "solve"),
        (lambda text: text.replace('"convtune":1', '"convtune":2'), "newer convtune"),
        (lambda text: text + '{"name": "a bench row"}', "expected one record"),
        (lambda text: "", "is empty"),
        (lambda text: "[" * 2_000_000, "longer than"),
        (lambda text: "SQLite format 3\0" + text, "not a database"),
    ],
)
def test_a_bad_source_is_named_and_nothing_is_merged(convtune, tuned, tmp_path, spoil, cause):
    (tmp_path / "bad.txt").write_text(spoil(convtune("db", "export").out))
    outcome = convtune("db", "merge", tuned, tmp_path / "bad.txt", "--db", tmp_path / "copy.db")
    assert outcome.status == 2 and "bad.txt" in outcome.err and cause in outcome.err
    assert not (tmp_path / "copy.db").exists()


def test_export_can_keep_to_one_devices_records(convtune, tuned, tmp_path):
    convtune("db", "export", "--device", "CPU", "--records-only", "-o", tmp_path / "cpu.jsonl")
    (entry,) = exchange.read_source(tmp_path / "cpu.jsonl")
    assert (entry.device, times(entry), entry.trials, entry.complete) == ("cpu", [9], (), True)
    assert "only for: cpu, cpu 2" in convtune("db", "export", "--device", "h100").err


def test_export_never_replaces_a_database_or_spoils_an_earlier_export(convtune, tuned, tmp_path):
    assert convtune("db", "export", "-o", tuned).status == 2
    assert times(Database(tuned).read("cpu", KEY)) == [9]
    (tmp_path / "earlier").write_text("kept")
    tuned.write_bytes(tuned.read_bytes()[:9000])
    assert convtune("db", "export", "-o", tmp_path / "earlier").status == 1
    assert (tmp_path / "earlier").read_text() == "kept"


def kinds(outcome):
    return {(row["kind"], row["subject"]) for row in outcome.rows}


def test_prune_drops_what_check_finds_and_foreign_rows_only_when_asked(convtune, user_db):
    stored(
        user_db,
        searched(
            real("direct", 9),
            real("im2col-gemm", 1, -1),
            real("im2col-gemm", 2, 1),
            trial("plug-in", time_us=3),
        ),
        searched(replace(real("direct", 4), config={"made_up": 1})),
    )
    stale, foreign = (
        {("outdated", "im2col-gemm"), ("invalid", "direct")},
        {("newer", "im2col-gemm"), ("unknown", "plug-in")},
    )
    checked = convtune("db", "check", "--json")
    assert (checked.status, kinds(checked)) == (1, stale | foreign)
    assert kinds(convtune("db", "prune", "--json")) == stale
    assert times(Database(user_db).read("cpu", KEY)) == [2, 3, 9]
    assert kinds(convtune("db", "prune", "--unknown", "--json")) == foreign
    entry = Database(user_db).read("cpu", KEY)
    assert times(entry) == [9]
    assert {name for search in entry.searches for name in search.solvers} == {"direct"}
    assert convtune("db", "check").status == 0


@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE records SET time_us = 'fast' WHERE problem_id = 2",
        "UPDATE trials SET config = '{' WHERE problem_id = 2",
        "UPDATE problems SET key = '' WHERE id = 2",
        "DELETE FROM problems WHERE id = 2",
    ],
)
def test_damaged_rows_are_found_and_pruned_alone(convtune, tuned, sql):
    sound = Database(tuned).read("cpu", KEY)
    with closing(sqlite3.connect(tuned)) as connection:
        connection.executescript(sql)
    assert {row["kind"] for row in convtune("db", "check", "--json").rows} == {"damaged"}
    assert convtune("db", "prune").status == convtune("db", "check").status == 0
    assert Database(tuned).read("cpu", KEY) == sound


@pytest.mark.parametrize("offset", [0, 200, 4096 * 3, 4096 * 6])
def test_a_corrupt_file_fails_the_check_and_is_never_written(convtune, tuned, tmp_path, offset):
    damaged = bytearray(tuned.read_bytes())
    damaged[offset : offset + 4096] = b"\x07" * 4096
    tuned.write_bytes(damaged)
    checked = convtune("db", "check", "--json")
    assert (checked.status, checked.rows[0]["kind"]) == (1, "corrupt")
    assert convtune("db", "prune").status == 1
    assert convtune("db", "merge", stored(tmp_path / "other.db", searched(trial()))).status == 1
    assert tuned.read_bytes() == damaged


def test_stats_count_by_device_and_an_outdated_record_wins_nothing(convtune, tuned):
    stored(tuned, searched(real("im2col-gemm", 1, -1)))
    assert convtune("db", "stats", "--json").rows[0] == {
        "device": "cpu",
        "problems": 1,
        "complete": 1,
        "records": 2,
        "outdated_records": 1,
        "trials": 3,
        "outcomes": {"ok": 2, "wrong": 1},
        "wins": {"direct": 1},
    }
    assert "won by direct" in convtune("db", "stats").out


@pytest.mark.parametrize("command", ["stats", "check", "prune", "export"])
def test_a_missing_database_is_bad_input_and_is_not_created(convtune, user_db, command):
    outcome = convtune("db", command, "--db", user_db)
    assert (outcome.status, user_db.exists()) == (2, False) and str(user_db) in outcome.err


@pytest.mark.parametrize("key", ["no key", KEY.replace("-g1-", "-g7-"), KEY.replace("-n1-", "-n01-")])
def test_a_key_that_no_call_can_have_is_named_and_not_merged(convtune, tmp_path, user_db, key):
    source = stored(tmp_path / "a.db", searched(real("direct", 9)), searched(real("direct", 9), key=key))
    result = convtune("db", "merge", source)
    assert (result.status, key in result.err) == (2, True)
    assert [entry.key for entry in Database(user_db).entries()] == [KEY]
    assert convtune("db", "check", "--db", source, "--json").rows == [
        {"kind": "unknown", "subject": key, "rows": 1}
    ]
    convtune("db", "prune", "--db", source)
    assert len(list(Database(source).entries())) == 2
    convtune("db", "prune", "--unknown", "--db", source)
    assert [entry.key for entry in Database(source).entries()] == [KEY]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode(convtune, tuned, tmp_path, mode):
    (output := tmp_path / "records.jsonl").touch()
    output.chmod(mode)
    assert convtune("db", "export", "-o", output).status == 0
    assert (output.stat().st_mode & 0o777, output.read_text()) == (mode, convtune("db", "export").out)


@pytest.mark.parametrize(
    ("command", "name"),
    [
        ("report", "plot.png"),
        ("report", "a.PDF"),
        ("db export", "a.jsonl.gz"),
        ("db export", "a.csv"),
        ("report", "a.webp"),
        ("report", "a.jsonl"),
        ("db export", "a.db"),
        ("db export", "a.jsonl.zst"),
    ],
)
def test_a_name_that_promises_another_format_is_refused(convtune, tuned, tmp_path, command, name):
    result = convtune(*command.split(), "-o", tmp_path / name)
    assert (result.status, name in result.err, (tmp_path / name).exists()) == (2, True, False)


def test_a_full_disk_is_reported_with_its_path(convtune, tuned, tmp_path, monkeypatch):
    assert "/dev/full" in convtune("db", "export", "-o", "/dev/full").err
    monkeypatch.setattr(exchange.tempfile, "TemporaryFile", partial(open, "/dev/full", "w+b"))
    result = convtune("db", "merge", tuned, "--db", tmp_path / "copy.db")
    assert (result.status, exchange.tempfile.gettempdir() in result.err) == (1, True)


def test_a_writer_ends_wal_mode_or_says_that_it_cannot(tuned, caplog):
    with closing(sqlite3.connect(tuned)) as other:
        other.execute("PRAGMA journal_mode = WAL")
        other.execute("SELECT * FROM problems").fetchall()
        Database(tuned).prepare()
    assert "stays in WAL mode" in caplog.text
    Database(tuned).prepare()
    with closing(sqlite3.connect(tuned)) as other:
        assert other.execute("PRAGMA journal_mode").fetchone() == ("delete",)


@pytest.mark.parametrize(
    ("content", "words"),
    [(gzip.compress(b"{}"), "compressed"), (b'[\n {"convtune": 1}]', "one object a line")],
    ids=["gzip", "array"],
)
def test_a_compressed_file_or_an_array_is_named_for_what_it_is(convtune, tmp_path, content, words):
    (path := tmp_path / "rows").write_bytes(content)
    for result in (convtune("db", "merge", path), convtune("compare", path, path)):
        assert (result.status, words in result.err) == (2, True)


def test_forget_removes_one_solvers_rows_or_a_problems(convtune, tuned):
    stored(tuned, searched(real("direct", 3), key=KEY + "-bias"))
    assert convtune("db", "forget", KEY, "--solver", "dirct").status == 2
    forgotten = convtune("db", "forget", KEY, "--solver", "direct", "--device", "cpu", "--json")
    assert forgotten.rows == [{"device": "cpu", "key": KEY, "rows": 2}]
    entry = Database(tuned).read("cpu", KEY)
    assert [row.solver for row in entry.trials] == ["im2col-gemm"] and not (entry.records or entry.complete)
    assert [row["device"] for row in convtune("db", "forget", KEY, "--json").rows] == ["cpu", "cpu 2"]
    assert [entry.key for entry in Database(tuned).entries()] == [KEY + "-bias"]
    assert convtune("db", "check").status == 0


def test_find_can_rank_every_solution(convtune, user_db):
    stored(user_db, searched(real("direct", 9), real("im2col-gemm", 5)))
    rows = convtune("find", KEY, "--all", "--device", "cpu", "--json").rows
    assert [(row["solver"], row["time_us"]) for row in rows] == [("im2col-gemm", 5), ("direct", 9)]
    assert convtune("find", KEY, "--device", "cpu", "--json").rows == rows[:1]


def test_the_shipped_records_are_shown_without_a_database(convtune, user_db):
    text = (SHIPPED_FOLDER / "h100.jsonl").read_text()
    assert convtune("db", "export", "--shipped", "--device", "h100").out.splitlines() == text.splitlines()
    assert "--shipped" in convtune("db", "export").err
    shown = convtune("db", "stats", "--json")
    assert shown.rows[0]["records"] == text.count('"record"') and "shipped" in shown.err
    assert not user_db.exists()
