"""Each special way of loading and storing is offered, and right."""

import pytest

from tests.contract.paths import PATHS, path_cases
from tests.emulator import H100, check, needs_compiler


@needs_compiler
@pytest.mark.parametrize("name", PATHS)
def test_path(name):
    cases = path_cases(name, H100)
    assert cases
    for case in (cases[0], cases[-1]):
        check(case.solver, case.problem, H100, case.config)
