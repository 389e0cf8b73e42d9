"""Keeps tests away from the user's own files, and skips those that need a missing GPU."""

import json
import os
from typing import NamedTuple

# Before NumPy loads: BLAS threads that spin on busy cores make the CPU solvers a hundred times slower.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import pytest

from solvers.cuda.driver import gpu_count
from tuner import settings

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="only a missing GPU may skip a test")


def _forbid_skip(config, report):
    if report.skipped and config.getoption("--fail-on-skip") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--fail-on-skip: {report.longrepr[-1]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _forbid_skip(collector.config, (yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("gpu") else _forbid_skip(item.config, report)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not gpu_count():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def kernel_cache_dir(tmp_path_factory):
    """One kernel cache for the whole run, also across xdist's workers."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "kernels"
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("CONVTUNE_")]:
            patch.delenv(name)
        patch.setenv("CONVTUNE_CACHE_DIR", str(folder))
        patch.setenv("CONVTUNE_DB", str(base / "session.db"))
        settings.reset()
        yield folder


@pytest.fixture(autouse=True)
def user_db(tmp_path, monkeypatch):
    """The path in CONVTUNE_DB: a new one for each test, with no file yet."""
    path = tmp_path / "user.db"
    monkeypatch.setenv("CONVTUNE_DB", str(path))
    settings.reset()
    yield path
    settings.reset()


@pytest.fixture
def noisy_start(tmp_path, monkeypatch):
    """Each new Python process greets on stdout, as some clusters' do."""
    (folder := tmp_path / "site").mkdir()
    (folder / "sitecustomize.py").write_text("print('cluster env\\nready', end='', flush=True)")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", str(folder), prepend=os.pathsep)


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def rows(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def convtune(capsys):
    """Run the command line in this process."""
    from tuner.cli import main

    def run(*arguments):
        capsys.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
