import logging
from collections import Counter

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def looked_up(caplog):
    """The keys that convtune's kernels have run in this test."""
    caplog.set_level(logging.INFO, "convtune")
    return lambda: {line.split(":")[0] for line in caplog.messages if "], " in line}


def _switch_to(library):
    from tuner import direct
    from tuner.runtime import table
    from tuner.torch import native, override, scope

    table.clear()
    while override._undo:
        for undo in override._undo.popitem()[1].values():
            undo()
    native._linked[:] = [library]
    direct._torch_path.cache_clear()
    override.set_process_level(scope.OFF)
    for owner, level in list(override._needs.items()):
        override.need(owner, level)


@pytest.fixture(params=["c", "python"])
def path(request):
    """Calls go through the C library, or as where it is missing. Afterwards convtune is disabled."""
    from tuner.torch import native

    library = native.linked()
    assert library or torch.__version__ < "2.10"
    _switch_to(library if request.param == "c" else None)
    yield request.param if library else "python"
    _switch_to(library)


@pytest.fixture
def served():
    """Calls since the test began, by solver, with "ours" for all of convtune's."""
    import tuner

    def totals():
        counts = Counter()
        for row in tuner.torch.usage():
            counts.update(
                dict.fromkeys({row.solver, "pytorch" if row.solver == "pytorch" else "ours"}, row.calls)
            )
        return counts

    before = totals()
    return lambda: totals() - before
