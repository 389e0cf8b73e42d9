"""The emulator runs a right kernel, and catches each kind of mistake."""

import ctypes
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from solvers import APPLICABLE, Kernel, Launch, Plan, Pointer, Problem, Solver, TensorMap
from solvers.reference import NUMPY_DTYPES
from tests.emulator import H100, EmulatorFault, check
from tuner.contract.emulator.build import runtime
from tuner.contract.emulator.tensor_maps import broken_rules

SOURCE = Path(__file__).with_name("mistakes.cu")
MISTAKES = re.findall(r"\w+", re.search(r"enum Mistake \{([^}]*)", SOURCE.read_text())[1])
PROBLEM = Problem(dtype="fp16", channels_last=True, n=1, c=128, k=16, input=(8, 8), filter=(1, 1))
PORTABLE, HOPPER = 0, 1


class Mistaken(Solver):
    name = "mistaken"

    def __init__(self, loop, mistake="NONE", **launch_changes):
        self.loop, self.mistake, self.launch_changes = loop, mistake, launch_changes

    def is_applicable(self, problem, device):
        return APPLICABLE

    def cost_us(self, problem, device, config):
        return 1

    def plan(self, problem, device, config):
        params = {
            "x_map": TensorMap(Pointer("x"), 2, (128, 64, 1), (256, 256), (64, 64, 1)),
            "w_map": TensorMap(Pointer("w"), 2, (128, 16, 1), (256, 256), (64, 16, 1)),
            **{name: Pointer(name) for name in "xwy"},
            "hopper": self.loop,
            "mistake": MISTAKES.index(self.mistake),
        }
        launch = Launch(Kernel.of(SOURCE, dtype=1), (1, 1, 1), 128 << self.loop, params, 80 * 128 + 16)
        return Plan((replace(launch, **self.launch_changes),))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("loop", "mistake", "complaint"),
    [
        (PORTABLE, "NO_PREDECESSOR_WAIT", "x is touched before await_predecessor"),
        (HOPPER, "NO_PREDECESSOR_WAIT", "x is touched before await_predecessor"),
        (PORTABLE, "GLOBAL_READ_PAST_END", "out-of-bounds global read.* byte 16384 of the 16384 in x"),
        (PORTABLE, "GLOBAL_WRITE_PAST_END", "out-of-bounds global write.* byte 2048 of the 2048 in y"),
        (PORTABLE, "SHARED_PAST_END", "out-of-bounds shared write"),
        (PORTABLE, "ARRAY_PAST_END", "out-of-bounds array index 8"),
        (PORTABLE, "MISALIGNED_VECTOR", r"misaligned access.*\n.*element.cuh:\d+ < mistakes.cu:\d+"),
        (PORTABLE, "MISALIGNED_COPY", "misaligned cp.async"),
        (PORTABLE, "WRITE_TO_INPUT", "a write to the input x"),
        (PORTABLE, "ELEMENT_LEFT_OUT", r"unwritten elements of y: 2 of .* first at \(0, 2, 0, 0, 1\)"),
        (PORTABLE, "DIVERGED_WARP", "a warp has diverged"),
        (PORTABLE, "NO_COPY_WAIT", "wrong result"),
        (PORTABLE, "NO_SYNC_AFTER_COPIES", "a race on shared byte"),
        (PORTABLE, "NO_SYNC_BEFORE_REFILL", r"a race .* this cp.async after thread \d+'s read"),
        (PORTABLE, "UNORDERED_EQUAL_WRITES", r"a race on shared byte 5: .* write after thread \d+'s write"),
        (HOPPER, "TOO_MANY_BYTES_EXPECTED", r"deadlock\nmbarrier.try_wait holds thread 0 .*mistakes.cu:\d+"),
        (HOPPER, "NO_BARRIER_WAIT", "a race on shared byte"),
        (HOPPER, "EARLY_RELEASE", "a race on shared byte"),
        (HOPPER, "RELEASE_FOR_OTHER_LANES", "a race .* this bulk copy after thread 1's read"),
        (HOPPER, "NO_PRODUCT_WAIT", "a warp returned with a wgmma in flight"),
        (HOPPER, "WRONG_SWIZZLE", "wrong result"),
        (HOPPER, "TOO_MANY_REGISTERS", "setmaxnreg takes 1024 more registers"),
    ],
)
def test_a_mistake_is_caught_and_leaves_the_emulator_working(loop, mistake, complaint, seed):
    with pytest.raises(EmulatorFault, match=complaint):
        check(Mistaken(loop, mistake), PROBLEM, H100, seed=seed)
    check(Mistaken(loop), PROBLEM, H100, seed=seed)


def test_an_endless_loop_is_caught():
    with pytest.raises(EmulatorFault, match="an endless loop"):
        check(Mistaken(PORTABLE, "ENDLESS_SPIN"), PROBLEM, H100)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"threads": 288}, "beyond the launch bounds"),
        ({"grid": (0, 1, 1)}, "empty or too large"),
        ({"grid": (1, 65536, 1)}, "empty or too large"),
        ({"shared_bytes": H100.shared_bytes + 1}, "do not fit"),
        ({"cluster_blocks": 2}, "do not divide"),
    ],
)
def test_a_launch_that_the_driver_would_refuse_is_caught(changes, complaint):
    with pytest.raises(EmulatorFault, match=complaint):
        check(Mistaken(HOPPER, **changes), PROBLEM, H100)


def test_pointers_are_no_better_aligned_than_the_problem_says():
    with pytest.raises(EmulatorFault, match="the address is a multiple of 16"):
        check(Mistaken(HOPPER), replace(PROBLEM, alignment_bytes=8), H100)


@pytest.mark.parametrize(
    ("field", "last_accepted", "first_refused", "rule"),
    [
        ("strides_bytes", (16, 16, 16), (24, 16, 16), "strides"),
        ("box", (16, 1024), (16, 1025), "1024 pixels"),
        ("box", (64, 1), (128, 1), "a row has"),
        ("lower_corner", (-128, 0), (-129, 0), "corners are from"),
        ("upper_corner", (127, 0), (128, 0), "corners are from"),
        ("upper_corner", (-7, 0), (-8, 0), "enclose a pixel"),
        ("pixel_steps", (8, 1), (9, 1), "steps"),
    ],
)
def test_the_limits_of_an_im2col_map(field, last_accepted, first_refused, rule):
    usual = TensorMap(Pointer("x"), 2, (64, 8, 8, 1), (128, 1024, 8192), (64, 64), (0, 0), (0, 0), (1, 1))
    assert not broken_rules(replace(usual, **{field: last_accepted}), 0)
    (broken,) = broken_rules(replace(usual, **{field: first_refused}), 0)
    assert rule in broken


@pytest.mark.parametrize(("operand", "dtype"), [(0, "fp16"), (1, "bf16")])
def test_rounding_to_16_bits_agrees_with_numpy_on_every_tie(operand, dtype):
    every = np.arange(2**15, dtype=np.uint16).view(NUMPY_DTYPES[dtype]).astype(np.float32)
    finite = every[np.isfinite(every)]
    ties = finite[1:] - np.diff(finite) / 2
    values = np.concatenate([ties, -np.nextafter(ties, 0), np.nextafter(ties, np.inf), [65520, np.inf]])
    rounded = [runtime().round_to_16_bits(operand, ctypes.c_float(value)) for value in values]
    with np.errstate(over="ignore"):
        assert rounded == values.astype(NUMPY_DTYPES[dtype]).view(np.uint16).tolist()
