"""Which solution a call gets, given the find mode and what is stored."""

import logging
import sqlite3
from dataclasses import replace

import numpy as np
import pytest

import tuner
import tuner.tuning.api
from perfdb import Database, Entry, Record, Search, Trial
from solvers.device import CPU, named_device
from solvers.registry import all_solvers
from tuner import settings
from tuner.runtime import call, dispatch
from tuner.select import misses, records
from tuner.select.predict import neighbour_configs, time_over_pytorchs
from tuner.tuning.measure.supervisor import CannotMeasureError

H100 = named_device("h100")
X, W = np.ones((2, 4, 6, 6), np.float32), np.ones((8, 4, 1, 1), np.float32)
SMALL = tuner.Problem(n=2, c=4, k=8, input=(6, 6), filter=(1, 1))
WGMMA, MMA = "igemm-fwd-wgmma", "igemm-fwd"


def layer(n=32, size=14, **more):
    sizes = dict(n=n, c=256, k=256, input=(size, size), filter=(3, 3), pad=(1, 1))
    return tuner.Problem(**dict(dtype="fp16", channels_last=True) | sizes | more)


def record(name, time_us, problem=SMALL, device=CPU, **changes):
    solver = all_solvers()[name]
    fields = dict(solver=name, solver_version=solver.version, config=solver.default_config(problem, device))
    return Record(time_us=time_us, **fields | changes)


def entry(*found, problem=SMALL, device=CPU, complete=True, trials=()):
    search = Search(solvers={each.solver: each.solver_version for each in found}, complete=complete)
    return Entry(device.name, problem.key, found, (search,), trials)


def store(stored):
    Database(settings.current().db).store(stored)
    settings.renew()


def best(problem=SMALL, device="cpu"):
    solution = tuner.find(problem, device)[0]
    return solution.solver, solution.source


@pytest.fixture(autouse=True)
def ship(monkeypatch, tmp_path):
    """Stands in for the shipped records, which start empty."""
    path = tmp_path / "shipped.db"
    monkeypatch.setattr(records, "SHIPPED", records.UserRecords(path))
    return Database(path).store


@pytest.fixture
def searches(monkeypatch):
    """The modes of the searches that calls start. Each finds `direct`, and stores nothing."""
    started = []

    def search(problem, device, ordinal, mode):
        started.append(mode)
        return [record("direct", 7)]

    monkeypatch.setattr(tuner.tuning.api, "tune_for_call", search)
    return started


@pytest.fixture
def ran(caplog):
    """Make a call, and give the last line that calls have logged."""
    caplog.set_level(logging.INFO, "convtune")

    def run():
        assert (tuner.conv_forward(X, W) == 4).all()
        return caplog.messages[-1]

    return run


def test_fast_predicts_notes_the_miss_and_writes_no_database(user_db, searches, ran):
    assert ran().startswith(SMALL.key) and ran().endswith("predicted")
    assert tuner.find(SMALL, "cpu")[0].time_us is None
    assert SMALL in misses.read(user_db)["cpu"] and not searches and not user_db.exists()


@pytest.mark.parametrize("mode", ["fast", "hybrid", "search", "db-only"])
def test_a_hit_is_used(mode, searches, ran):
    store(entry(record("im2col-gemm", 1), record("direct", 2)))
    with tuner.options(find_mode=mode):
        assert "im2col-gemm" in ran() and ran().endswith("user")
    assert not searches and not misses.read(settings.current().db)


@pytest.mark.parametrize("mode", ["hybrid", "search", "normal"])
def test_a_miss_is_timed_once_even_if_nothing_can_be_stored(mode, searches, ran):
    with tuner.options(find_mode=mode):
        assert "direct" in ran() and "direct" in ran() and best() == ("direct", "user")
    assert searches == [mode]


def test_normal_times_a_hit_too(searches, ran):
    store(entry(record("im2col-gemm", 1)))
    with tuner.options(find_mode="normal"):
        assert "direct" in ran()


def test_a_real_search_serves_later_fast_calls(ran):
    assert ran().endswith("predicted")
    with tuner.options(find_mode="hybrid"):
        ran()
    assert ran().endswith("user")


@pytest.mark.parametrize(("ours_us", "winner"), [(10.2, WGMMA), (10.4, "gemm-rewrite")])
def test_a_near_tie_goes_to_what_is_cheaper_to_launch(ours_us, winner):
    problem = layer(filter=(1, 1), pad=(0, 0))
    found = record("gemm-rewrite", 10, problem, H100), record(WGMMA, ours_us, problem, H100)
    store(entry(*found, problem=problem, device=H100))
    assert best(problem, "h100") == (winner, "user")


def test_a_capture_puts_the_search_off(monkeypatch, searches, ran):
    with tuner.options(find_mode="search"):
        with monkeypatch.context() as patch:
            patch.setattr(call.Call, "is_capturing", lambda site: True)
            assert ran().endswith("predicted") and not searches
        assert ran().endswith("user") and searches == ["search"]


def test_a_device_that_cannot_be_measured_costs_one_warning(monkeypatch, caplog):
    def search(*arguments):
        raise CannotMeasureError("out of memory")

    monkeypatch.setattr(tuner.tuning.api, "tune_for_call", search)
    with tuner.options(find_mode="search"):
        assert (tuner.conv_forward(X, W) == 4).all() and (tuner.conv_forward(X[:1], W) == 4).all()
    assert len(caplog.records) == 1 and "out of memory" in caplog.text


def test_db_only_raises_on_a_miss_even_after_a_fast_call(ran):
    ran()
    with tuner.options(find_mode="db-only"), pytest.raises(tuner.NotTunedError, match=SMALL.key):
        ran()


def test_the_filter_applies_to_hits_and_names_its_refusals():
    store(entry(record("im2col-gemm", 1), record("direct", 2)))
    with tuner.options(only_solver="direct"):
        assert best() == ("direct", "user")
    with tuner.options(only_solver="gemm-rewrite"):
        assert best() == ("gemm-rewrite", "predicted")
        with pytest.raises(ValueError, match=r"only_solver='gemm-rewrite' \(gemm-rewrite: \w+"):
            best(layer())


def test_a_choice_over_the_workspace_limit_yields_whatever_its_record_claims():
    problem = layer(channels_last=False)
    fast, slow = record(WGMMA, 1, problem, H100, workspace_bytes=0), record("direct", 900, problem, H100)
    store(entry(fast, slow, problem=problem, device=H100))
    assert tuner.find(problem, "h100")[0].workspace_bytes > 0
    with tuner.options(workspace_limit=0):
        assert best(problem, "h100") == ("direct", "user")
        assert {each.workspace_bytes for each in tuner.find(layer(3, channels_last=False), "h100")} == {0}


@pytest.mark.parametrize(
    ("complete", "winner"), [(True, ("direct", "user")), (False, ("im2col-gemm", "shipped"))]
)
def test_the_user_comes_first_unless_the_search_was_narrowed(ship, complete, winner):
    ship(entry(record("im2col-gemm", 1)))
    store(entry(record("direct", 2), complete=complete))
    assert best() == winner


@pytest.mark.parametrize(
    "changes",
    [dict(solver="gone"), dict(solver=WGMMA), dict(solver_version=99), dict(config={"evil": 1})],
)
def test_a_record_that_todays_solver_does_not_accept_is_skipped(changes):
    store(entry(record("im2col-gemm", 1.9, **changes), record("direct", 2)))
    assert best() == ("direct", "user")


def test_a_far_slower_record_does_not_inherit_an_outdated_win():
    outdated = record("im2col-gemm", 1, solver_version=99)
    store(entry(outdated, record("direct", 100), record("gemm-rewrite", 200)))
    assert best() == ("im2col-gemm", "predicted")


def test_a_config_that_was_wrong_here_is_neither_served_nor_predicted(ship):
    shipped = record("gemm-rewrite", 1)
    ship(entry(shipped))
    identity = dict(solver=shipped.solver, solver_version=shipped.solver_version, config=shipped.config)
    store(entry(complete=False, trials=(Trial(outcome="wrong", **identity),)))
    assert "gemm-rewrite" not in [each.solver for each in tuner.find(SMALL, "cpu")]


@pytest.mark.parametrize("mode", ["fast", "hybrid"])
@pytest.mark.parametrize("damage", ["garbage", "locked", "newer"])
def test_a_bad_database_costs_one_warning_and_is_left_alone(user_db, caplog, damage, mode):
    store(entry(record("direct", 2)))
    holder = sqlite3.connect(user_db, isolation_level=None)
    if damage == "garbage":
        user_db.write_bytes(b"not a database" * 100)
    before = user_db.read_bytes()
    holder.execute({"locked": "BEGIN EXCLUSIVE", "newer": "PRAGMA user_version = 999", "garbage": ""}[damage])
    if damage == "newer":
        before = user_db.read_bytes()
    with tuner.options(find_mode=mode, only_solver="direct"):
        assert (tuner.conv_forward(X, W) == 4).all() and (tuner.conv_forward(X[:1], W) == 4).all()
    holder.close()
    assert len(caplog.records) == 1 and str(user_db) in caplog.text
    assert user_db.read_bytes() == before


def take_library_from(solver, monkeypatch):
    class LibraryError(Exception):
        """As nvmath's is, it is of no built-in kind."""

    def failing(site, solution, now):
        if solution.solver == solver:
            raise LibraryError("no such library")
        return call.BoundCall(site, solution, now)

    monkeypatch.setattr(dispatch, "BoundCall", failing)


def test_a_solution_that_cannot_be_loaded_yields_to_the_next(monkeypatch, ran, caplog):
    store(entry(record("im2col-gemm", 1), record("direct", 2)))
    take_library_from("im2col-gemm", monkeypatch)
    assert "direct" in ran() and "no such library" in caplog.text


def test_prediction_follows_the_nearest_records_against_the_cost_ranking(ship):
    assert best(layer(30), "h100") == (WGMMA, "predicted")
    for problem, times_us in ((layer(32), (90, 30)), (layer(1, 112, c=32), (10, 90))):
        found = [record(name, t, problem, H100) for name, t in zip((WGMMA, MMA), times_us, strict=True)]
        ship(entry(*found, problem=problem, device=H100))
    settings.renew()
    assert best(layer(30), "h100") == best(layer(30, dtype="bf16"), "h100") == (MMA, "predicted")
    assert best(layer(2, 112, c=32), "h100") == (WGMMA, "predicted")


@pytest.mark.parametrize(("dtype", "ragged_size"), [("fp16", 14), ("bf16", 10), ("fp32", 9)])
def test_a_loss_on_ragged_planes_does_not_rule_a_solver_out_for_aligned_ones(ship, dtype, ragged_size):
    pointwise = dict(filter=(1, 1), pad=(0, 0), channels_last=False, dtype=dtype, tf32=dtype == "fp32")
    ragged, aligned = (layer(size=size, **pointwise) for size in (ragged_size, 12))
    times_us = {MMA: 10, WGMMA: 20}
    ship(entry(*(record(*each, ragged, H100) for each in times_us.items()), problem=ragged, device=H100))
    with tuner.options(only_solver="igemm"):
        assert best(replace(ragged, n=48), "h100") == (MMA, "predicted")
        assert best(aligned, "h100") == (WGMMA, "predicted")


def test_a_neighbours_cluster_is_not_borrowed_where_the_tiles_already_fill_the_gpu(ship):
    solver, gradient = all_solvers()["winograd-wgmma"], dict(direction="bwd-weights", dtype="fp32")
    near, wider = (
        layer(*sizes, k=k, channels_last=False, **gradient) for sizes, k in (((16, 48), 256), ((64, 28), 512))
    )
    config = solver.default_config(wider, H100) | {"split_fill_percent": 0, "sharing": 0, "cluster_splits": 2}
    ship(entry(record(solver.name, 400, near, H100, config=config), problem=near, device=H100))
    with tuner.options(only_solver=f"={solver.name}"):
        assert tuner.find(wider, "h100")[0].config["cluster_splits"] == 1


def test_winograd_is_predicted_for_wide_layers_only():
    assert best(layer(size=28, dtype="fp32", c=512, k=512), "h100") == ("winograd-wgmma", "predicted")
    assert best(layer(size=28, dtype="fp32", c=32, k=32), "h100") == (WGMMA, "predicted")


def test_a_beaten_solver_is_only_scored_when_the_better_one_cannot_be_loaded(ship, monkeypatch, ran):
    near = replace(SMALL, n=SMALL.n + 1)
    times_us = {"im2col-gemm": 1, "direct": 50, "gemm-rewrite": 90}
    ship(entry(*(record(name, time_us, near) for name, time_us in times_us.items()), problem=near))
    direct, scored = all_solvers()["direct"], []
    cost_us = direct.cost_us
    monkeypatch.setattr(direct, "cost_us", lambda *place: scored.append(place) or cost_us(*place))
    assert "im2col-gemm" in ran() and not scored

    take_library_from("im2col-gemm", monkeypatch)
    settings.renew()
    assert "direct" in ran() and scored
    assert [each.solver for each in tuner.find(SMALL, "cpu")] == list(times_us)


@pytest.mark.parametrize(("batch", "is_alike"), [(33, True), (128, False)])
def test_a_borrowed_config_yields_to_a_cheaper_one_unless_its_problem_is_alike(ship, batch, is_alike):
    solver, near = all_solvers()[MMA], layer(batch)
    default = solver.default_config(layer(), H100)
    narrow = {**default, "tile_n": 16}
    ship(entry(record(MMA, 10, near, H100, config=narrow), problem=near, device=H100))
    with tuner.options(only_solver=f"={MMA}"):
        chosen = tuner.find(layer(), "h100")[0].config
    assert (chosen == narrow) == is_alike
    assert is_alike or solver.cost_us(layer(), H100, chosen) < solver.cost_us(layer(), H100, default)


def test_a_solver_that_borrows_badly_still_offers_its_default(ship):
    """Odd planes would be packed by the neighbour's config, and the library is slow on them too."""
    near, odd = (layer(128, size, channels_last=False, k=32, filter=(1, 1), pad=(0, 0)) for size in (28, 35))
    ship(
        entry(
            record(WGMMA, 25, near, H100), record("gemm-rewrite", 25, near, H100), problem=near, device=H100
        )
    )
    chosen = tuner.find(odd, "h100")[0]
    assert [kernel.name for kernel in chosen.plan.kernels] == ["igemm_wgmma"]


def test_another_gpus_records_feed_prediction_but_never_hit(ship):
    config = all_solvers()[MMA].candidates(layer(), named_device("a100"))[5]
    ship(entry(record(MMA, 30, layer(), H100, config=config), problem=layer(), device=H100))
    solution = tuner.find(layer(), "a100")[0]
    assert (solution.config, solution.source) == (config, "predicted")
    assert neighbour_configs(layer(), named_device("a100")) == [(all_solvers()[MMA], config)]
    assert neighbour_configs(layer(), CPU) == []


def test_a_compiled_kernel_is_preferred_only_when_it_is_nearly_as_good(ship, monkeypatch):
    solver = all_solvers()[MMA]
    ranked = solver.candidates(layer(), H100)
    kernels = solver.plan(layer(), H100, ranked[0]).kernels
    rival = next(config for config in ranked if solver.plan(layer(), H100, config).kernels != kernels)
    monkeypatch.setattr(type(solver), "cost_us", lambda *arguments: 10)
    for n, config in ((31, ranked[0]), (33, rival)):
        ship(entry(record(MMA, 10, layer(n), H100, config=config), problem=layer(n), device=H100))
    with tuner.options(only_solver=f"={MMA}"):
        for compiled in (ranked[0], rival):
            monkeypatch.setattr(
                tuner.Solution, "is_compiled", lambda s, _, wanted=compiled: s.config == wanted
            )
            assert tuner.find(layer(), "h100")[0].config == compiled
        monkeypatch.setattr(type(solver), "cost_us", lambda _, p, d, config: 12 if config == rival else 10)
        assert tuner.find(layer(), "h100")[0].config == ranked[0]


def test_the_find_command_and_tuning_the_misses(convtune, ran):
    ran()
    (row,) = convtune("find", SMALL.key, "--device", "cpu", "--json").rows
    assert (row["key"], row["source"], row["time_us"]) == (SMALL.key, "predicted", None)
    with tuner.options(find_mode="db-only"):
        assert convtune("find", SMALL.key, "--device", "cpu").status == 1
    (tuned,) = convtune("tune", "--misses", "--device", "cpu", "--json").rows
    (row,) = convtune("find", SMALL.key, "--device", "cpu", "--json").rows
    assert (row["solver"], row["time_us"], row["source"]) == (tuned["solver"], tuned["time_us"], "user")


def test_the_compile_command_fills_the_cache_without_a_gpu(convtune, tmp_path):
    with tuner.options(cache_dir=tmp_path / "kernels", only_solver="direct"):
        assert "1 compiled, 0 already" in convtune("compile", SMALL.key, "--device", "a100").err
        assert tuner.find(SMALL, "a100")[0].is_compiled(settings.current())
        assert "0 compiled, 1 already" in convtune("compile", SMALL.key, "--device", "a100").err
        assert convtune("compile", SMALL.key, "--device", "cpu").status == 2


def test_the_winner_on_the_same_chip_is_taken_whatever_the_costs_say(ship):
    ship(
        entry(record(MMA, 10, layer(), H100), record(WGMMA, 20, layer(), H100), problem=layer(), device=H100)
    )
    ship(entry(record(WGMMA, 1, layer(33), H100), problem=layer(33), device=named_device("h200")))
    found = tuner.find(layer(), "h200")
    assert (found[0].solver, found[0].source, found[0].time_us) == (MMA, "predicted", None)
    assert len({solution.solver for solution in found}) == len(found) > 2
    with tuner.options(only_solver=f"={WGMMA}"):
        assert best(layer(), "h200") == (WGMMA, "predicted")


def test_a_close_shipped_problem_says_how_pytorch_will_compare(ship):
    stored = entry(record(WGMMA, 30, layer(), H100), problem=layer(), device=H100)
    ship(replace(stored, searches=(replace(stored.searches[0], torch_us=40),)))
    close, far = (tuner.find(layer(n), "h100")[0] for n in (48, 4096))
    assert [time_over_pytorchs(each, settings.current()) for each in (close, far)] == [0.75, None]
