"""The kernels that fill, compute the reference and inspect, run by the emulator."""

import dataclasses

import numpy as np
import pytest

from solvers import Problem
from solvers.cuda.compiler import compile_kernel
from solvers.reference import NUMPY_DTYPES, convolve, dense_array, random_operands, reference_of
from solvers.reference.base import exact_buffer
from solvers.reference.conv import value_limit
from solvers.reference.conv_gpu import reference_plan
from tests.emulator import H100
from tests.solvers.test_epilogue import LATE
from tests.solvers.test_reference import random_problem
from tests.tuner.planted import SMALL
from tuner.contract.emulator.launch import Buffer, run_launch
from tuner.tuning.measure.plans import FINDINGS, PAUSE, fill_plan, inspect_blocks, inspect_plan
from tuner.tuning.measure.rig import GUARD_BYTES, POISON, Layout


def run(plan, **buffers):
    for launch in plan.steps:
        run_launch(launch, buffers, H100, 0, SMALL.scalars)


def holding(name, array):
    buffer = Buffer(name, array.nbytes, 16, writable=True)
    buffer.bytes[:] = array.ravel("K").view(np.uint8)
    return buffer


def test_the_reference_kernel_agrees_with_the_reference_on_arrays():
    for problem in (*map(random_problem, range(40)), *map(Problem.parse, LATE)):
        operands, wide = random_operands(problem), "i4" if problem.result_dtype == "int32" else "f4"
        exact = convolve(problem, operands).astype(wide)
        buffers = {name: holding(name, array) for name, array in operands.items()}
        result = buffers[exact_buffer(problem.result)] = Buffer("result", exact.nbytes, 16, writable=True)
        run(reference_plan(problem), **buffers)
        strides = [exact.itemsize * step for step in problem.strides(problem.result)]
        found = np.ndarray(exact.shape, exact.dtype, result.bytes, strides=strides)
        np.testing.assert_allclose(found, exact, 2e-7, 1e-12, err_msg=problem.key)


@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_every_set_is_filled_with_the_values_that_the_tolerance_expects(dtype):
    problem = dataclasses.replace(SMALL, dtype=dtype, residual=True)
    layout = Layout(problem)
    memory = Buffer("sets", 2 * layout.size_bytes, 256, writable=True)
    views = {name: Buffer(name, 0, 16, writable=True) for name in problem.inputs}
    for name, view in views.items():
        view.address = memory.address + layout.offsets_bytes[name]
    run(fill_plan(problem, H100, layout, problem.inputs, 2), sets=memory, **views)
    first, second = memory.bytes.reshape(2, -1)
    assert (first == second).all()
    assert memory.written.sum() == 2 * sum(map(problem.size_bytes, problem.inputs))
    for name in problem.inputs:
        values = dense_array(problem, name, first[layout.offsets_bytes[name] :]).astype(float)
        values /= value_limit(problem, name)
        assert (values.mean(), values.var()) == pytest.approx((0, 1 / 3), abs=0.07)


@pytest.mark.parametrize("dtype", ["fp16", "int8"])
def test_the_inspection_finds_what_the_comparison_on_arrays_finds(dtype):
    problem = dataclasses.replace(SMALL, dtype=dtype, n=9)
    layout, exact = Layout(problem), convolve(problem, random_operands(problem))
    buffers = {
        "set": Buffer("set", layout.size_bytes, 256, writable=False),
        "exact": holding("exact", exact.astype("i4" if dtype == "int8" else "f4")),
        "findings": Buffer("findings", inspect_blocks(problem, H100) * FINDINGS.itemsize, 16, writable=True),
        "workspace": Buffer("before", GUARD_BYTES, 16, writable=False),
        "workspace_end": Buffer("after", GUARD_BYTES, 16, writable=False),
    }
    plan = inspect_plan(problem, H100, layout)
    plan.steps[0].params["guards"][2] = dataclasses.replace(plan.steps[0].params["guards"][2], offset_bytes=0)
    memory = buffers["set"].bytes
    result = dense_array(problem, "y", memory[layout.offsets_bytes["y"] :])
    result[...] = exact.astype(NUMPY_DTYPES[problem.result_dtype])

    def find():
        run(plan, **buffers)
        return {name: buffers["findings"].bytes.view(FINDINGS)[name].sum() for name in FINDINGS.names}

    clean = find()
    result.flat[[0, -1]] += 1
    memory[layout.offsets_bytes["w"]] = memory[layout.offsets_bytes["y"] - 1] = POISON - 1
    buffers["workspace_end"].bytes[-1] = 0
    spoilt, tolerance = find(), reference_of(problem).tolerance("y")
    assert (clean["bad_elements"], clean["bad_guard_bytes"]) == (0, 0)
    assert (spoilt["bad_elements"], spoilt["bad_guard_bytes"]) == (2, 2)
    assert all(clean[name] != spoilt[name] for name in ("result_checksum", "inputs_checksum"))
    verdict = tolerance.judge(spoilt["squared_error"], spoilt["squared_exact"], 2)
    assert verdict.error == pytest.approx(tolerance.compare(result, exact).error, rel=1e-4)


@pytest.mark.parametrize(
    ("architecture", "dtype"), [("sm_75", "fp16"), ("sm_80", "int8"), ("sm_90a", "bf16"), ("sm_120", "fp32")]
)
def test_they_compile(architecture, dtype):
    problem = dataclasses.replace(SMALL, dtype=dtype)
    layout = Layout(problem)
    for plan in (
        reference_plan(problem),
        fill_plan(problem, H100, layout, problem.inputs, 1),
        inspect_plan(problem, H100, layout),
        PAUSE,
    ):
        assert plan.kernels[0].name.encode() in compile_kernel(plan.kernels[0], architecture)[0]
