import threading
from pathlib import Path

import pytest

import tuner
from tuner import settings


def test_options_nest_over_configure_over_the_environment(monkeypatch):
    monkeypatch.setenv("CONVTUNE_FIND_MODE", " DB_ONLY\r")
    monkeypatch.setenv("CONVTUNE_WORKSPACE_LIMIT", "0")
    monkeypatch.setenv("CONVTUNE_FIND_ONLY_SOLVER", "")
    settings.reset()
    now = settings.current
    assert (now().find_mode, now().workspace_limit, now().only_solver) == ("db-only", 0, None)
    tuner.configure(find_mode="hybrid", db="~/x.db")
    with tuner.options(find_mode="search", only_solver="direct"), tuner.options(workspace_limit=None):
        assert (now().find_mode, now().workspace_limit, now().only_solver) == ("search", None, "direct")
    assert (now().find_mode, now().db, now().workspace_limit) == ("hybrid", Path.home() / "x.db", 0)


def test_options_stay_in_their_thread():
    seen, entered = [], threading.Event()
    thread = threading.Thread(target=lambda: entered.wait() and seen.append(settings.current().find_mode))
    thread.start()
    with tuner.options(find_mode="search"):
        entered.set()
        thread.join()
    assert seen == ["adaptive"]


def test_equal_options_keep_calls_warm():
    with tuner.options(find_mode="db-only"):
        first = settings.current()
    with settings.using(first):
        assert settings.current() is first


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("find_mode", "quick", ValueError),
        ("only_solver", "fft", ValueError),
        ("workspace_limit", -1, ValueError),
        ("workspace_limit", 1.5, TypeError),
        ("db", 3, TypeError),
        ("mode", "fast", TypeError),
    ],
)
def test_a_bad_setting_is_named_and_changes_nothing(name, value, error):
    with pytest.raises(error, match=name):
        tuner.configure(**{"find_mode": "search", name: value})
    assert settings.current().find_mode == "adaptive"


@pytest.mark.parametrize("variable", ["FIND_MODE", "FIND_ONLY_SOLVER", "WORKSPACE_LIMIT", "LOG_LEVEL"])
def test_a_bad_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(f"CONVTUNE_{variable}", "1G")
    settings.reset()
    with pytest.raises(ValueError, match=f"CONVTUNE_{variable}"):
        settings.current()
