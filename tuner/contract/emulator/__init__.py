"""Runs the kernels' own CUDA sources on the CPU. See docs/testing.md."""

from tuner.contract.emulator.launch import EmulatorFault
from tuner.contract.emulator.plans import check, emulate, emulated_device
