"""Short ways to make rows."""

from perfdb import Entry, Search, Trial, best_records

KEY = "fwd-fp32-NCHW-n1-c8-k8-g1-i8x8-f3x3-p1x1-s1x1-d1x1"


def trial(solver="gemm", tile=1, time_us=10.0, version=1, outcome="ok", **others):
    return Trial(
        solver=solver,
        solver_version=version,
        config={"tile": tile},
        outcome=outcome,
        time_us=time_us,
        **others,
    )


def searched(*trials, key=KEY, device="cpu", complete=True, **summary):
    """The entry that a search with these trials stores."""
    records = best_records(each.as_record() for each in trials if each.outcome == "ok")
    search = Search(
        solvers={each.solver: each.solver_version for each in trials}, complete=complete, **summary
    )
    return Entry(device, key, records, (search,), trials)


def times(entry):
    return [record.time_us for record in entry.records]
