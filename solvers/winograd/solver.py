"""`winograd`: 2.25 times fewer products, on the implicit GEMM's kernels, for four times the bytes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from solvers.device import Device
from solvers.igemm.cost import cost_us
from solvers.igemm.packing import PackJob, is_exact_fp32
from solvers.igemm.solver import HopperImplicitGemm, ImplicitGemm
from solvers.igemm.tiling import Tiling
from solvers.ops.conv import Conv
from solvers.plan import Launch, Plan, Pointer, TensorMap, round_up
from solvers.solver import Applicability, Config, Solver, refuse
from solvers.winograd.transforms import POINTS, gemms_of, tile_count, transform_launch

MAX_ELEMENTS = 2**31 - 2**20  # of one transformed operand
_ALIGNMENT_BYTES = 1024  # of each part of the workspace
_LAUNCH_US, _BANDWIDTH_SHARE = 2.0, 0.85  # of the transforms, as measured on an H100


def _moved(value: Any, starts_bytes: Mapping[str, int]) -> Any:
    """A launch's parameters, with each buffer replaced by its place in the workspace."""
    match value:
        case Pointer():
            return Pointer("workspace", starts_bytes[value.buffer] + value.offset_bytes)
        case TensorMap():
            return replace(value, pointer=_moved(value.pointer, starts_bytes))
        case dict():
            return {name: _moved(member, starts_bytes) for name, member in value.items()}
        case list() | tuple():
            return [_moved(entry, starts_bytes) for entry in value]
    return value


class Winograd(Solver[Conv]):
    """Its configs are those of the implicit GEMM that multiplies the points."""

    igemm: ClassVar[type[ImplicitGemm]] = ImplicitGemm
    name = "winograd"
    version, parameters, defaults = igemm.version, igemm.parameters, igemm.defaults
    understands = igemm.understands

    def _solver(self, problem: Conv) -> ImplicitGemm:
        return self.igemm(gemms_of(problem).direction)

    def _tiling(self, problem: Conv, device: Device, config: Config) -> tuple[Tiling, PackJob | None]:
        """The GEMMs' tiling, and a job taken out of its packing: one that B's transform does on its way."""
        tiling = self._solver(problem).tiling(gemms_of(problem), device, config)
        split = next((job for job in tiling.gemm.packs if job.is_b and job.keeps_layout), None)
        packs = tuple([job for job in tiling.gemm.packs if job is not split])
        return tiling._replace(gemm=tiling.gemm._replace(packs=packs)), split

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if not is_exact_fp32(problem):
            return refuse("needs exact fp32: any other type would round the transformed tiles too coarsely")
        if problem.rank > 2 or problem.filter != (1, 3, 3) or max(*problem.stride, *problem.dilation) > 1:
            return refuse("needs a 2-D 3x3 filter, with no stride or dilation")
        if problem.groups > 1:
            return refuse("needs one group, as the points take the groups' place")
        _, middle, largest = sorted((tile_count(problem), problem.c, problem.k))
        if POINTS * middle * largest > MAX_ELEMENTS:
            return refuse("counts a transformed operand's elements in 32 bits")
        return self._solver(problem).is_applicable(gemms_of(problem), device)

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        return self._solver(problem).is_valid(gemms_of(problem), device, config)

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        return self._solver(problem).configs(gemms_of(problem), device)

    def default_config(self, problem: Conv, device: Device) -> Config:
        return self._solver(problem).default_config(gemms_of(problem), device)

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        """The three transforms move each operand and its points once."""
        tiling, split = self._tiling(problem, device, config)
        low_bytes = split.size_bytes // 2 if split else 0
        moved_bytes = problem.total_bytes + tiling.gemm.problem.total_bytes + low_bytes
        transforms_us = 3 * _LAUNCH_US + moved_bytes / (_BANDWIDTH_SHARE * device.bytes_per_us)
        return transforms_us + cost_us(tiling)

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        tiling, split = self._tiling(problem, device, config)
        gemms, plan = tiling.gemm.problem, self.igemm.loop.plan(tiling)
        starts_bytes, end_bytes = {"workspace": 0}, plan.workspace_bytes
        transforms = []
        for operand in (*gemms.inputs, gemms.result):
            if split and operand == split.source.buffer:
                transforms.append(transform_launch(problem, operand, split.pointer, split.low_pointer))
                continue
            starts_bytes[operand] = round_up(end_bytes, _ALIGNMENT_BYTES)
            end_bytes = starts_bytes[operand] + gemms.size_bytes(operand)
            transforms.append(transform_launch(problem, operand, Pointer("workspace", starts_bytes[operand])))
        launches = [step for step in plan.steps if isinstance(step, Launch)]
        products = [replace(launch, params=_moved(launch.params, starts_bytes)) for launch in launches]
        return Plan((*transforms[:-1], *products, transforms[-1]), end_bytes)


class HopperWinograd(Winograd):
    igemm = HopperImplicitGemm
    name = "winograd-wgmma"
    version, parameters, defaults = igemm.version, igemm.parameters, igemm.defaults
