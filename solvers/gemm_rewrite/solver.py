"""When a convolution is a GEMM, and which of the library's algorithms runs it."""

import math
from dataclasses import replace
from functools import partial
from typing import ClassVar

from solvers.cpu.arithmetic import host_plan
from solvers.cpu.gemm import convolve_as_gemm
from solvers.device import Device
from solvers.direct.partials import partial_bytes, plan_with_sum, summing_cost_us
from solvers.gemm_rewrite.cublas import ATTRIBUTES, CublasGemm
from solvers.gemm_rewrite.gemm import Gemm, as_gemm, rows_are_channels, windows_are_runs
from solvers.igemm.packing import is_exact_fp32
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Plan, Pointer, ceil_div, round_up
from solvers.problem import MAX_SIZE
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

# cuBLASLt may add a GEMM's terms one by one. In fp32, the rounding of this many stays under 2e-6.
MAX_FP32_TERMS = 8192
# Tensor cores truncate as they add, which costs about 2e-9 of the sum for each term.
MAX_TENSOR_TERMS = 2**18
MAX_BATCHES = 65535
TILE_OVERHEAD_TERMS = 24  # a tile's start and its stores take as long as so many terms of its sums
# The library's rate on an H100, as a share of the 16-bit peak: in exact fp32, by the element's bytes, and at
# most where rows are aligned to under 16 bytes.
_EXACT_FP32_SPEED, _SPEEDS = 0.052, {4: 0.25, 2: 0.8, 1: 1.4}
_UNALIGNED_SPEEDS = {8: 0.27, 4: 0.17, 2: 0.1, 1: 0.1}
_MEMORY_SPEED, _TF32_MEMORY_SPEED = 0.92, 0.75  # as a share of the memory's peak
_LAUNCH_US = 3.0
FIRST_CHOICE = dict.fromkeys(ATTRIBUTES, 0) | {"algorithm": -1}


def _gpu_gemm(problem: Conv) -> Gemm:
    """An exact fp32 bwd-weights is cut into equal batches of few enough pixels, where some count fits.

    Other types would make only a few long batches, which cuBLASLt runs many times slower than one GEMM.
    """
    splits = 1
    if problem.direction == "bwd-weights" and is_exact_fp32(problem) and rows_are_channels(problem):
        pixels = problem.n * math.prod(problem.output)
        fewest = ceil_div(pixels, MAX_FP32_TERMS)
        counts = range(fewest, min(4 * fewest, fewest + 1000))
        splits = next((count for count in counts if pixels % count == 0), 1)
    return as_gemm(problem, splits)


def _partial_sums(problem: Conv, gemm: Gemm) -> int:
    return gemm.batches if problem.direction == "bwd-weights" else 1


def _library_rules(problem: Conv) -> Applicability:
    gemm = _gpu_gemm(problem)
    if problem.activation not in (None, "relu"):
        return refuse(f"cuBLASLt has no epilogue that computes our {problem.activation}")
    if problem.late_residual or problem.late_scale:
        return refuse("cuBLASLt's epilogue has its steps in one order")
    if problem.scale:
        return refuse("cuBLASLt has no epilogue that makes a scale from a norm's tensors")
    if problem.bias and not rows_are_channels(problem):
        return refuse("cuBLASLt's bias needs channels last")
    if problem.bias and problem.result == "x" and problem.taps > 1:
        return refuse("cuBLASLt's bias would need a value for each tap of a transposed layer")
    if problem.has_epilogue and min(gemm.a.rows, gemm.a.columns, gemm.b.columns) == 1:
        return refuse("an epilogue needs a product of matrices, not of vectors")
    if problem.dtype == "int8" and not rows_are_channels(problem):
        return refuse("int8 needs channels last")
    if problem.dtype == "int8" and (gemm.a.columns % 4 or problem.k % 4 or problem.alignment_bytes < 4):
        return refuse("int8 needs channels and alignment in multiples of 4")
    if max(map(problem.elements, "xwy")) > MAX_SIZE:
        return refuse("needs operands of fewer than 2^31 elements")
    if gemm.batches > MAX_BATCHES:
        return refuse(f"needs at most {MAX_BATCHES} GEMMs in a batch")
    if gemm.a.columns > (max_terms := MAX_FP32_TERMS if is_exact_fp32(problem) else MAX_TENSOR_TERMS):
        return refuse(f"a GEMM keeps its accuracy over at most {max_terms} terms")
    return APPLICABLE


def _call(problem: Conv, config: Config) -> CublasGemm:
    gemm = _gpu_gemm(problem)
    partials_bytes = partial_bytes(problem, _partial_sums(problem, gemm))
    return CublasGemm(
        gemm=replace(gemm, result=replace(gemm.result, buffer="workspace")) if partials_bytes else gemm,
        dtype=problem.dtype,
        result_dtype="fp32" if partials_bytes else problem.result_dtype,
        tf32=problem.tf32,
        bias=problem.bias,
        residual=problem.residual,
        relu=problem.activation == "relu",
        alignment_bytes=problem.alignment_bytes,
        workspace=Pointer("workspace", round_up(partials_bytes, 256)),
        workspace_bytes=config["workspace_mib"] << 20,
        algorithm=tuple(config[name] for name in ATTRIBUTES),
    )


class GemmRewrite(Solver[Conv]):
    """A config is a cuBLASLt algorithm's attributes, and the workspace that it was offered with."""

    name = "gemm-rewrite"
    understands = OPTIONAL_FEATURES
    parameters: ClassVar = {**dict.fromkeys(ATTRIBUTES, tuple(range(-8, 1024))), "workspace_mib": (0, 1, 32)}

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if problem.taps > 1 and not windows_are_runs(problem):
            return refuse("needs a 1x1 or 1x1x1 filter, or windows that cut x's memory into equal runs")
        if problem.taps == 1 and max(problem.stride) > 1:
            return refuse("needs a stride of 1")
        if any(problem.pad) or (problem.taps == 1 and problem.output != problem.input):
            return refuse("needs no padding")
        if problem.groups > 1:
            return refuse("needs one group")
        if problem.dtype == "fp8":
            return refuse("the library's fp8 sums are not held to our tolerance")
        if problem.is_quantised and problem.has_epilogue:
            return refuse("pointwise work is never folded into a quantised GEMM")
        return _library_rules(problem) if device.is_gpu else APPLICABLE

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        sizes_mib = self.parameters["workspace_mib"] if device.is_gpu else (0,)
        return [FIRST_CHOICE | {"workspace_mib": size_mib} for size_mib in sizes_mib]

    def candidates(self, problem: Conv, device: Device) -> list[Config]:
        """The default, then all that the heuristic offers, each with the least workspace it came with."""
        default = self.default_config(problem, device)
        if not device.is_gpu:
            return [default]
        offers: dict[tuple[int, ...], tuple[int, Config]] = {}
        for config in self.configs(problem, device):
            for place, algorithm in enumerate(_call(problem, config).offered_algorithms()):
                attributes = dict(zip(ATTRIBUTES, algorithm, strict=True))
                offers.setdefault(algorithm, (place, {**config, **attributes}))
        ranked = sorted(offers.values(), key=lambda offer: offer[0])
        return [default, *(config for _, config in ranked if self.accepts(problem, device, config))]

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        if not device.is_gpu:
            return 30 + problem.flops / device.tensor_flops_per_us + problem.total_bytes / device.bytes_per_us
        gemm, splits = _gpu_gemm(problem), _partial_sums(problem, _gpu_gemm(problem))
        rows, terms, columns = gemm.a.rows, gemm.a.columns, gemm.b.columns
        speed = _EXACT_FP32_SPEED if is_exact_fp32(problem) else _SPEEDS[problem.element_bytes]
        memory_speed = _TF32_MEMORY_SPEED if problem.tf32 else _MEMORY_SPEED
        memory_us = (
            (problem.total_bytes + partial_bytes(problem, splits)) / memory_speed / device.bytes_per_us
        )
        leading_bytes = [max(m.steps[1:]) * problem.element_bytes for m in (gemm.a, gemm.b, gemm.result)]
        alignment_bytes = math.gcd(problem.alignment_bytes, *leading_bytes)
        if alignment_bytes < 16:  # its fast kernels need 16 bytes
            speed, memory_us = min(speed, _UNALIGNED_SPEEDS[alignment_bytes]), 1.4 * memory_us
        # Few tiles fill the GPU only by splitting their sums, which needs workspace.
        tiles = ceil_div(rows, 64) * ceil_div(columns, 64) * gemm.batches
        parts = min(max(1, terms // 512), max(1, (config["workspace_mib"] << 20) // (tiles * 64 * 64 * 4)))
        busy = min(1, tiles * parts / device.sm_count)
        tile_flops = 2 * 64 * 64 * (terms + TILE_OVERHEAD_TERMS)
        arithmetic_us = tiles * tile_flops / (speed * device.tensor_flops_per_us)
        # Among equals the middle size wins: some of its fastest kernels want a little workspace.
        tie_break_us = {0: 0.2, 1: 0.0, 32: 0.1}[config["workspace_mib"]]
        product_us = max(arithmetic_us, memory_us) / busy
        return _LAUNCH_US + product_us + summing_cost_us(problem, device, splits) + tie_break_us

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        if not device.is_gpu:
            return host_plan(problem, partial(convolve_as_gemm, problem, as_gemm(problem)))
        call = _call(problem, config)
        workspace_bytes = call.workspace.offset_bytes + call.workspace_bytes
        return plan_with_sum(problem, call, _partial_sums(problem, call.gemm), workspace_bytes)
