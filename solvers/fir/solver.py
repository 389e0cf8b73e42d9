"""`fir`: which problems it takes, how a config divides one among warps, and what that costs."""

from pathlib import Path
from typing import ClassVar

from solvers.device import Device, fitting_blocks
from solvers.direct.launches import CLOCKS_PER_US
from solvers.direct.partials import gradient_params, plan_with_sum, summing_cost_us
from solvers.fir.correlation import correlation_of, long_axis
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Kernel, Launch, Plan, Pointer, ceil_div, epilogue_params, round_up, type_macros
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

MIN_TAPS = 16  # a shorter filter does not repay its staging
MAX_NARROW_CHANNELS = 4
MAX_PERIOD = 2**16
MAX_COUNT = 2**30  # which leaves room in 32 bits for a tile and a chunk past the end
MAX_CHUNK_TERMS = 512
MAX_WARP_STEPS = 2048  # one chain of so many fp32 additions keeps its rounding well under 2e-6
_STAGED_TERMS = 128  # that a warp loads at once: 32 * BATCH in fir.cu
_SCHEDULERS = 4  # of an SM
_SOURCE = Path(__file__).with_name("fir.cu")


class _Division:
    """A block takes a tile of one line's results. Its warps, and any splits, take the steps in turn."""

    def __init__(self, problem: Conv, device: Device, config: Config) -> None:
        correlation = self.correlation = correlation_of(problem)
        strip, warps = config["strip"], config["warps"]
        self.tiles = ceil_div(correlation.phase_results, 32 * strip)
        self.blocks = self.tiles * correlation.result_lines
        is_wgrad = problem.direction == "bwd-weights"
        splits = max(1, config["sm_warps"] * device.sm_count // (self.blocks * warps)) if is_wgrad else 1
        # Chunks are as long as they can be, while every warp still gets one.
        chunks = ceil_div(correlation.phase_terms, MAX_CHUNK_TERMS)
        chunks = round_up(chunks, ceil_div(splits * warps, correlation.term_lines))
        self.chunk_terms = round_up(ceil_div(correlation.phase_terms, chunks), 2 * strip)
        self.chunks = ceil_div(correlation.phase_terms, self.chunk_terms)
        self.steps = self.chunks * correlation.term_lines
        self.warp_steps = ceil_div(self.steps, splits * warps)
        if is_wgrad:
            self.warp_steps = min(self.warp_steps, MAX_WARP_STEPS)
        self.splits = ceil_div(self.steps, self.warp_steps * warps)
        self.staged_terms = round_up(self.chunk_terms, _STAGED_TERMS)
        self.filter_start = (32 + ceil_div(self.staged_terms, strip)) * (strip | 4)
        self.warp_values = self.filter_start + self.staged_terms
        self.shared_bytes = 4 * warps * self.warp_values


class Fir(Solver[Conv]):
    """A thread holds `strip` neighbouring results, and a block's `warps` share their sums. Backward-weights
    is also split among blocks, until each SM has about `sm_warps` warps."""

    name = "fir"
    understands = OPTIONAL_FEATURES
    parameters: ClassVar = {
        "strip": (4, 8, 12, 16, 20),
        "warps": (1, 2, 4, 8),
        "sm_warps": (16, 64),
    }

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if max(problem.filter) < MIN_TAPS:
            return refuse(f"needs at least {MIN_TAPS} taps along one axis")
        if device.compute_capability < 80:
            return refuse("needs a GPU from sm_80 on")
        if min(problem.c, problem.k) > MAX_NARROW_CHANNELS * problem.groups:
            return refuse(f"needs groups of at most {MAX_NARROW_CHANNELS} input or output channels")
        periods = problem.stride[long_axis(problem)], problem.dilation[long_axis(problem)]
        if min(periods) > 1 or max(periods) > MAX_PERIOD:
            return refuse("takes a stride or a dilation along the filter, of up to 2^16, but not both")
        axes = zip(problem.output, problem.stride, problem.filter, problem.dilation, problem.pad, strict=True)
        reach = max([size * stride + taps * dilation + pad for size, stride, taps, dilation, pad in axes])
        if max(reach, *map(problem.elements, "xwy")) >= MAX_COUNT:
            return refuse("needs operands and padded axes of under 2^30 elements")
        correlation = correlation_of(problem)
        steps = correlation.term_lines * ceil_div(correlation.phase_terms, MAX_CHUNK_TERMS)
        if problem.direction != "bwd-weights" and steps > MAX_WARP_STEPS:
            return refuse(f"adds at most {MAX_WARP_STEPS} lines of up to {MAX_CHUNK_TERMS} taps to a result")
        return APPLICABLE

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        return problem.direction == "bwd-weights" or config["sm_warps"] == self.parameters["sm_warps"][0]

    def floor_us(self, problem: Conv, device: Device) -> float:
        """Every scheduler issues a warp's multiply-add in every clock. So few channels keep cuDNN off the
        tensor cores too."""
        arithmetic_us = problem.flops / (2 * 32 * _SCHEDULERS * device.sm_count * CLOCKS_PER_US)
        return max(arithmetic_us, problem.floor_us(device))

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        """The clocks that one warp takes from its scheduler, and those that it spends waiting for memory."""
        division, strip, warps = _Division(problem, device, config), config["strip"], config["warps"]
        correlation = division.correlation
        along, terms = correlation.along, correlation.phase_terms / division.chunks
        busy_share = 1 / (correlation.across[0].divisor * correlation.across[1].divisor)

        def access_clocks(step: int) -> float:
            """A warp's access takes turns of the SM's one L1: up to one for each lane."""
            return max(8, _SCHEDULERS * min(32, abs(step) * problem.element_bytes / 2))

        batches = division.staged_terms / 32
        staging = (strip + batches) * access_clocks(along.result_step * along.term_step * along.source_stride)
        staging += batches * access_clocks(along.result_step * along.divisor * along.filter_stride)
        step_clocks = 120 + busy_share * (staging + terms * max(strip + 1, 6))
        storing = strip / warps * (10 + access_clocks(along.term_step * along.divisor * along.result_stride))
        clocks = 150 + division.warp_steps * step_clocks + storing
        waiting = 700 * (1 + division.warp_steps * busy_share * division.staged_terms / _STAGED_TERMS)
        sm_blocks = ceil_div(division.blocks * division.splits, device.sm_count)
        resident = min(
            sm_blocks, 32, fitting_blocks(device, 32 * warps * (40 + 4 * strip), division.shared_bytes)
        )
        issuing = ceil_div(sm_blocks * warps, _SCHEDULERS) * clocks
        unhidden = sm_blocks / resident * (clocks + waiting)
        busy_us = (issuing**3 + unhidden**3) ** (1 / 3) / CLOCKS_PER_US
        memory_us = 1.2 * problem.total_bytes / device.bytes_per_us
        return 2 + max(busy_us, memory_us) + summing_cost_us(problem, device, division.splits)

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        division, is_wgrad = _Division(problem, device, config), problem.direction == "bwd-weights"
        correlation = division.correlation
        choices = {"strip": config["strip"], "warps": config["warps"], "wgrad": is_wgrad}
        params = {
            "source": correlation.source,
            "filter": correlation.filter,
            "result": Pointer(problem.result),
            "gradient": gradient_params(problem, division.splits) if is_wgrad else None,
            "epilogue": epilogue_params(problem),
            "along": correlation.along._asdict(),
            "across": [axis._asdict() for axis in correlation.across],
            "kept": [digit._asdict() for digit in correlation.kept],
            "summed": correlation.summed._asdict(),
            "result_phases": correlation.result_phases,
            "tiles": division.tiles,
            "term_phases": correlation.term_phases,
            "chunks": division.chunks,
            "chunk_terms": division.chunk_terms,
            "steps": division.steps,
            "splits": division.splits,
            "warp_values": division.warp_values,
            "filter_start": division.filter_start,
        }
        kernel = Kernel.of(
            _SOURCE, **type_macros(problem, finishes=True), **choices, fused=problem.has_epilogue
        )
        grid = division.blocks * division.splits, 1, 1
        launch = Launch(kernel, grid, 32 * config["warps"], params, division.shared_bytes)
        return plan_with_sum(problem, launch, division.splits)
