"""The view `winners`, as another SQLite client reads it."""

import math
import random
import sqlite3
from contextlib import closing

from perfdb import Database
from solvers.reference.conv_cases import random_problem
from tests.perfdb.rows import searched, trial


def select(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(sql)]


def test_a_convolutions_columns_are_its_keys_parts(user_db):
    problems = {
        problem.key: problem for problem in (random_problem(random.Random(seed)) for seed in range(200))
    }
    with Database(user_db).writing() as transaction:
        for key in problems:
            transaction.put(searched(trial(), key=key))
    rows = select(user_db, "SELECT * FROM winners")
    assert len(rows) == len(problems)
    for row in rows:
        problem = problems[row["key"]]
        for name in ("operation", "direction", "dtype", "layout", "n", "c", "k", "groups"):
            assert row[name] == getattr(problem, name), row
        for name in ("filter", "pad", "stride", "dilation"):
            assert row[name] == "x".join(map(str, getattr(problem, name)[-problem.rank :])), row
        assert (row["depth"], row["height"], row["width"]) == problem.input, row
        assert (row["pixels"], row["kind"]) == (math.prod(problem.input), None), row


def test_a_norm_has_its_own_parts_and_no_others(user_db):
    for key in (
        "norm-bwd-bf16-NHWC-group-n2-c64-g8-i49-silu-gradients",
        "norm-fwd-fp32-NCHW-batch-n4-c3-i1-gelu",
    ):
        Database(user_db).store(searched(trial(), key=key))
    columns = "operation, direction, dtype, layout, kind, n, c, groups, pixels, k, width, filter, stride"
    assert [tuple(row.values()) for row in select(user_db, f"SELECT {columns} FROM winners ORDER BY n")] == [
        ("norm", "bwd", "bf16", "NHWC", "group", 2, 64, 8, 49, None, None, None, None),
        ("norm", "fwd", "fp32", "NCHW", "batch", 4, 3, None, 1, None, None, None, None),
    ]


def test_each_device_has_one_winner_of_the_latest_version(user_db):
    Database(user_db).store(searched(trial(time_us=1), device="a", torch_us=8))
    Database(user_db).store(searched(trial(tile=2, time_us=4, version=2), trial("slow"), device="a"))
    Database(user_db).store(searched(trial("other", time_us=6), device="b"))
    assert select(
        user_db, "SELECT solver, config, time_us, torch_us FROM winners WHERE c > 7 ORDER BY device"
    ) == [
        {"solver": "gemm", "config": '{"tile":2}', "time_us": 4, "torch_us": 8},
        {"solver": "other", "config": '{"tile":1}', "time_us": 6, "torch_us": None},
    ]
