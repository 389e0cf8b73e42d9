import math
import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from perfdb import OUTCOMES, Entry, Search, Trial, best_records
from perfdb.text import entry_lines, parse_entries
from tests.perfdb.rows import KEY, searched, times, trial

trials = st.builds(
    trial,
    solver=st.sampled_from(["a", "b"]),
    tile=st.integers(1, 2),
    time_us=st.sampled_from([1.0, 2.0, 0.1 + 0.2]),
    version=st.integers(1, 2),
    outcome=st.sampled_from(("ok", "ok", *OUTCOMES)),
    workspace_bytes=st.sampled_from([0, 64]),
    ordinal=st.integers(0, 2),
    detail=st.text(max_size=3),
)
entries = st.builds(
    lambda some, complete, default_us: searched(*some, complete=complete, default_us=default_us),
    st.lists(trials, max_size=4),
    st.booleans(),
    st.sampled_from([None, 5.0, 6.0]),
)


@settings(max_examples=80)
@given(entries, entries, entries)
def test_merging_ignores_order_grouping_and_repetition(a, b, c):
    whole = a.merged(b).merged(c)
    assert whole == c.merged(b).merged(a) == b.merged(a.merged(c)) == whole.merged(b)


@settings(max_examples=40)
@given(entries)
def test_text_and_pickle_give_the_entry_back(entry):
    assert list(parse_entries(entry_lines(entry))) == [entry] == [pickle.loads(pickle.dumps(entry))]


@pytest.mark.parametrize(
    ("outcome", "kept_us"),
    [("wrong", [9]), ("fault", [9]), ("hang", [9]), ("out-of-memory", [1, 9]), ("compile-error", [1, 9])],
)
def test_an_unsafe_outcome_anywhere_removes_the_record(outcome, kept_us):
    trusting = searched(trial("fast", time_us=1), trial("slow", time_us=9))
    assert times(trusting.merged(searched(trial("fast", outcome=outcome)))) == kept_us


def test_a_fault_in_an_old_version_does_not_bar_the_new_one():
    entry = searched(trial(outcome="fault")).merged(searched(trial(version=2, time_us=3)))
    assert [record.time_us for record in entry.current_records({"gemm": 2})] == [3]


def test_best_records_keep_a_slower_config_only_for_its_smaller_workspace():
    tried = [(5, 100), (6, 100), (7, 10), (8, 50), (9, 0), (10, 0)]
    records = [trial(tile=us, time_us=us, workspace_bytes=size).as_record() for us, size in tried]
    assert [record.time_us for record in best_records(reversed(records))] == [5, 7, 9]


def test_the_order_of_a_configs_names_makes_no_difference():
    one, other = (
        Trial(solver="s", solver_version=1, config=config, outcome="hang")
        for config in ({"a": 1, "b": 2}, {"b": 2, "a": 1})
    )
    assert Entry("cpu", KEY, trials=(one, other)).trials == (one,)


def test_a_failed_trial_can_always_be_stored():
    failed = trial(outcome="wrong", error=math.nan, detail="\udcff" + "x" * 10_000)
    assert (failed.error, failed.detail) == (None, "?" + "x" * 1999)
    with pytest.raises(ValueError, match="wrong"):
        failed.as_record()


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("time_us", value) for value in (0, -1, math.nan, math.inf, 10**400, "3", True)),
        *(("config", value) for value in ({"tile": "1); evil("}, {"tile": 1.0}, {"tile": True}, {1: 1}, [])),
        *(("solver", value) for value in ("", "a\nb", None, "x" * 5000)),
        ("solver_version", 2**63),
        ("workspace_bytes", -1),
        ("outcome", "fine"),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_bad_value_is_refused_by_name(field, value):
    with pytest.raises(ValueError, match=field):
        Trial(**{**vars(trial()), field: value})


def test_torch_time_can_be_noted_without_a_search():
    noted = Entry("cpu", KEY, searches=(Search(solvers={}, complete=False, torch_us=4),))
    entry = searched(trial(), default_us=12).updated(noted)
    assert (entry.torch_us, entry.default_us, entry.complete, noted.complete) == (4, 12, True, False)
