"""The records that ship must keep up with the solvers."""

import itertools

import pytest

import tuner
from perfdb.runtime import SHIPPED_FOLDER
from perfdb.text import HEADER, entry_lines, parse_entries
from solvers.device import named_device
from tuner.select import records
from tuner.select.choice import _launch_cost
from tuner.select.defaults import completed
from tuner.workloads import read_workload, suite_names

H100 = named_device("h100")


@pytest.mark.parametrize("name", ["h100", "h200"])
def test_the_file_is_sorted_as_lookups_need_and_reads_back_whole(name):
    header, *lines = (SHIPPED_FOLDER / f"{name}.jsonl").read_text(encoding="ascii").splitlines()
    assert header == HEADER and lines == sorted(lines)
    assert list(itertools.chain.from_iterable(map(entry_lines, parse_entries(lines)))) == lines


def test_every_fastest_record_is_what_a_call_runs_unless_a_tie_is_cheaper_to_launch():
    keys = records.SHIPPED.keys(H100.name)
    suites = read_workload([name for name in suite_names() if name != "demo"]).problems
    assert {problem.key for problem in suites} <= set(keys)
    with tuner.options(find_mode="db-only"):
        for key in keys:
            fastest = completed(records.SHIPPED.lookup(H100.name, key).records[0])
            found = tuner.find(key, H100)
            served = next(
                each for each in found if (each.solver, each.config) == (fastest.solver, fastest.config)
            )
            chosen = found[0]
            assert served.source == chosen.source == "shipped", key
            if chosen is not served:
                assert chosen.time_us <= 1.03 * fastest.time_us, key
                assert _launch_cost(chosen) < _launch_cost(served), key
