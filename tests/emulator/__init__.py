"""The emulator as this project's tests use it: it builds in the checkout, and skips without g++."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from tuner.contract.emulator import EmulatorFault, build, check, emulate, emulated_device

__all__ = ["A100", "H100", "EmulatorFault", "check", "needs_compiler", "run_plan"]

H100 = emulated_device("h100")
A100 = replace(emulated_device("a100"), sm_count=3)
needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="the kernel emulator needs g++")

build.library_dir = lambda: Path(__file__).parents[2] / "build" / "emulator"
if not shutil.which("g++"):
    build.require_tools = lambda: pytest.skip(needs_compiler.kwargs["reason"])


def run_plan(plan, problem, device, operands, seed=0):
    return emulate(plan, problem, device, operands, seed)[problem.result]
