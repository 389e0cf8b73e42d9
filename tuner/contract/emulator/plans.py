"""Runs a whole plan on poisoned buffers, and holds its result to the reference."""

import struct
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from solvers.cuda.params import pack_params
from solvers.device import Device, named_device
from solvers.norm import NORM_BUFFERS
from solvers.plan import HostCall, Launch, Plan
from solvers.problem import Problem
from solvers.reference import compare, dense_array, random_operands, reference_of
from solvers.solver import Config, Solver
from tuner.contract.emulator.cublas import run_gemm
from tuner.contract.emulator.launch import Buffer, EmulatorFault, run_launch

_WORKSPACE_ALIGNMENT_BYTES = 256


def emulated_device(device: Device | str) -> Device:
    """A named device gets so few SMs that persistent blocks go round their loops on small problems too."""
    if isinstance(device, Device):
        return device
    device = named_device(device)
    return replace(device, sm_count=min(device.sm_count, 4))


def _describe(wrong: np.ndarray) -> str:
    """Where the marked elements lie."""
    places = np.argwhere(wrong)
    spans = ", ".join(f"{axis.min()}..{axis.max()}" for axis in places.T)
    return f"{len(places)} of {wrong.shape}, within [{spans}], first at {tuple(places[0].tolist())}"


def emulate(
    plan: Plan, problem: Problem, device: Device, operands: Mapping[str, Any], seed: int = 0
) -> dict[str, np.ndarray]:
    """All that a plan writes. The seed decides the order of blocks, warps and lanes.

    The operands stay as they are. They may also hold scalars, and the buffers of a plan from `with_norm`.
    """
    scalars = {name: operands.get(name, default) for name, default in problem.scalars.items()}
    buffers = {}
    for name in problem.operands:
        alignment_bytes = problem.operand_alignment_bytes(name)
        buffers[name] = Buffer(name, problem.size_bytes(name), alignment_bytes, name in problem.written)
    arrays = {name: dense_array(problem, name, buffer.bytes) for name, buffer in buffers.items()}
    for name in NORM_BUFFERS & operands.keys() if problem.operation == "conv" and "mean" in operands else ():
        buffers[name] = Buffer(name, operands[name].nbytes, operands[name].itemsize, False)
        arrays[name] = buffers[name].bytes.view(operands[name].dtype)
    for name in arrays.keys() & operands.keys() - set(problem.results):
        arrays[name][...] = operands[name]
        arrays[name].flags.writeable = name in problem.updated
    if plan.workspace_bytes:
        buffers["workspace"] = Buffer("workspace", plan.workspace_bytes, _WORKSPACE_ALIGNMENT_BYTES, True)
        arrays["workspace"] = buffers["workspace"].bytes

    for step in plan.steps:
        if isinstance(step, Launch):
            run_launch(step, buffers, device, seed, scalars)
        elif isinstance(step, HostCall):
            step.run(arrays | scalars)
        else:
            run_gemm(step, {name: buffer.bytes for name, buffer in buffers.items()})

    # Only launches record their writes. What other steps leave out stays poisoned, and so is wrong.
    for name in problem.results if all(isinstance(step, Launch) for step in plan.steps) else ():
        written = buffers[name].written
        if written is not None and not written.all():
            whole = written.reshape(problem.elements(name), -1).all(axis=1)
            by_element = np.ndarray(problem.shape(name), bool, whole, strides=problem.strides(name))
            raise EmulatorFault(f"unwritten elements of {name}: {_describe(~by_element)}")
    return {name: arrays[name] for name in problem.written}


@lru_cache(maxsize=4)
def _operands_and_reference(problem: Problem) -> tuple[Mapping[str, np.ndarray], Mapping[str, np.ndarray]]:
    operands = random_operands(problem)
    return operands, reference_of(problem).exact(operands)


def check(
    solver: Solver,
    problem: Problem,
    device: Device,
    config: Config | None = None,
    seed: int = 0,
    plan_only: bool = False,
) -> None:
    """Fail unless the solver applies and this config, or else its default, gives the right result."""
    if not (applicability := solver.is_applicable(problem, device)):
        raise AssertionError(f"{solver.name} refuses {problem}: {applicability.reason}")
    config = solver.default_config(problem, device) if config is None else config
    case = f"{solver.name} {dict(config)} on {problem} ({device.name}, seed {seed})"
    if not solver.accepts(problem, device, config):
        raise AssertionError(f"the config is not valid: {case}")
    plan = solver.plan(problem, device, config)
    if not plan.steps or any(isinstance(step, HostCall) == device.is_gpu for step in plan.steps):
        raise AssertionError(f"a plan needs steps, HostCalls on the CPU and Launches on a GPU: {case}")
    if plan_only:
        for launch in (step for step in plan.steps if isinstance(step, Launch)):
            try:
                pack_params(launch, problem.scalars)
            except (ValueError, struct.error) as error:
                raise AssertionError(f"the values do not fit struct Params: {error}\n{case}") from None
        return

    operands, exact = _operands_and_reference(problem)
    try:
        written = emulate(plan, problem, device, operands, seed)
    except (AssertionError, ValueError, OSError, struct.error) as fault:  # also a kernel that cannot be built
        raise EmulatorFault(f"{fault}\n{case}") from fault
    for name, values in written.items():
        if not (verdict := compare(problem, operands, values, exact[name], name)):
            distance = np.nan_to_num(np.abs(values.astype(np.float64) - exact[name]), nan=np.finfo(float).max)
            worst = np.unravel_index(distance.argmax(), distance.shape)
            raise EmulatorFault(
                f"wrong result, {replace(verdict, operand=name)}."
                f" The worst are {_describe(distance >= distance.max() / 100)}; one is {values[worst]},"
                f" not {exact[name][worst]} (NaN comes from memory that was not ready)\n{case}"
            )
    if problem.deterministic:
        again = emulate(plan, problem, device, operands, seed + 1)
        if any(again[name].tobytes() != values.tobytes() for name, values in written.items()):
            raise EmulatorFault(f"the result depends on the order of threads\n{case}")
