"""Brings configs that were stored before a solver gained a parameter up to date."""

from dataclasses import replace
from typing import TypeVar

from perfdb import Entry, JobRecord, Record, Trial
from solvers.registry import all_solvers

Row = TypeVar("Row", Record, JobRecord, Trial)


def completed(row: Row) -> Row:
    solver = all_solvers().get(row.solver)
    if solver is None or row.config.keys() >= solver.defaults.keys():
        return row
    return replace(row, config={**solver.defaults, **row.config})


def with_defaults(entry: Entry) -> Entry:
    records, trials = tuple(map(completed, entry.records)), tuple(map(completed, entry.trials))
    is_unchanged = (records, trials) == (entry.records, entry.trials)
    return entry if is_unchanged else replace(entry, records=records, trials=trials)
