"""Runs the kernels' own CUDA sources on the CPU. See docs/testing.md."""

from tests.emulator.build import needs_compiler
from tests.emulator.launch import EmulatorFault
from tests.emulator.plans import A100, H100, check, run_plan

__all__ = ["A100", "H100", "EmulatorFault", "check", "needs_compiler", "run_plan"]
