"""The filter's gradient from channels-first lines, with nothing packed. cuda/igemm_lines.cu explains how."""

import itertools
import math
from typing import Any, ClassVar

from solvers.device import Device
from solvers.igemm.line_tiles import ARRANGEMENTS, LineTiling, word_bytes
from solvers.igemm.packing import is_exact_fp32
from solvers.igemm.passes import Partials, kernel_of, reduce_launch
from solvers.igemm.space import least_padding
from solvers.igemm.tiling import MAX_TENSOR_TERMS
from solvers.igemm.windows import MIN_WORD_BYTES
from solvers.ops.conv import OPTIONAL_FEATURES, Conv
from solvers.plan import Launch, Plan, Pointer, ceil_div
from solvers.solver import APPLICABLE, Applicability, Config, Solver, refuse

MAX_WIDTH_TAPS, MAX_WIDTH_STRIDE, MAX_REACH = 9, 4, 64  # which the smallest tile has room for
MAX_COUNT = 2**29
STEP_BYTES = (
    128,
    256,
)  # of each channel of dy. Shorter steps wait at barriers, and longer ones leave L1 no room
# The attributes of a tiling that the kernel has as constants.
COMPILED_IN = (
    *("lines", "piece_bytes", "tile_channels", "row_warpgroups", "column_warpgroups", "column_taps"),
    *("x_head", "x_words", "x_word_bytes", "dy_word_bytes", "x_pitch_bytes"),
)


def _lines_param(problem: Conv, name: str, stride: tuple[int, ...], **more: Any) -> dict[str, Any]:
    """The `Lines` of the kernel."""
    image, channel, depth, line, _ = (step * problem.element_bytes for step in problem.strides(name))
    strides = {"image_bytes": image, "channel_bytes": channel, "depth_bytes": depth, "line_bytes": line}
    return {"start": Pointer(name), "stride": stride, "step_bytes": stride[1] * line, **strides, **more}


def _x_param(tiling: LineTiling) -> dict[str, Any]:
    """Where the taps along the height are columns, the positions are x's own lines."""
    problem, (depth_pad, height_pad, width_pad) = tiling.problem, tiling.problem.pad
    # Lines and words past the last window are not read: a NaN would survive the zeros past dy's end.
    ends = [max(0, end - pad) for end, pad in zip(_spans(problem), problem.pad, strict=True)]
    return _lines_param(
        problem,
        "x",
        problem.stride,
        channels=problem.c // tiling.gemms,
        height_taps=problem.filter[1] // tiling.column_taps,
        rows=tiling.rows,
        sizes=[*map(min, problem.input, ends)],
        lower=(-depth_pad, 0 if tiling.column_taps > 1 else -height_pad, -width_pad - tiling.x_head),
        dilation=problem.dilation[:2],
    )


def _dy_param(tiling: LineTiling) -> dict[str, Any]:
    problem, channels = tiling.problem, tiling.problem.k // tiling.gemms
    lower = 0, problem.pad[1] + 1 - tiling.column_taps if tiling.column_taps > 1 else 0, 0
    rows = {"channels": channels, "height_taps": 1, "rows": channels, "dilation": None}
    return _lines_param(problem, "y", (1, 1, 1), sizes=problem.output, lower=lower, **rows)


def _spans(problem: Conv, more_positions: int = 0) -> list[int]:
    """From the first window's start to the last one's end, along each axis."""
    axes = zip(problem.output, problem.stride, problem.filter, problem.dilation, strict=True)
    return [(size + more_positions - 1) * stride + (taps - 1) * step + 1 for size, stride, taps, step in axes]


class LinesGradient(Solver[Conv]):
    name = "igemm-bwd-weights-lines"
    understands = OPTIONAL_FEATURES
    parameters: ClassVar = {
        "tile_channels": (16, 32, 64, 96, 128),
        "arrangement": tuple(range(len(ARRANGEMENTS))),
        "piece_bytes": (32, 64, 128),
        "lines": (1, 2, 4, 8),
    }

    def is_applicable(self, problem: Conv, device: Device) -> Applicability:
        if problem.direction != "bwd-weights":
            return refuse(f"computes bwd-weights, not {problem.direction}")
        if device.compute_capability != 90:
            return refuse("needs Hopper's wgmma (sm_90)")
        if problem.channels_last or is_exact_fp32(problem):
            return refuse("needs channels first, in 16 bits or TF32")
        if problem.taps == 1:
            return refuse("a 1x1 filter has no taps to shift, and its planes load faster whole")
        if min(word_bytes(problem, sizes[2]) for sizes in (problem.input, problem.output)) < MIN_WORD_BYTES:
            return refuse(f"the lines of x and dy must start at multiples of {MIN_WORD_BYTES} bytes")
        taps, stride, dilation = problem.filter[2], problem.stride[2], problem.dilation[2]
        if taps > MAX_WIDTH_TAPS or stride > MAX_WIDTH_STRIDE or (taps - 1) * dilation > MAX_REACH:
            limits = f"{MAX_WIDTH_TAPS} taps that span {MAX_REACH} pixels, and a stride of {MAX_WIDTH_STRIDE}"
            return refuse(f"along the width it takes up to {limits}")
        reach = max(_spans(problem, more_positions=self.parameters["lines"][-1])) + max(problem.pad)
        positions = problem.n * math.prod(map(max, problem.input, problem.output))
        if max(reach, positions, problem.elements("w") * ceil_div(positions, MAX_TENSOR_TERMS)) > MAX_COUNT:
            return refuse("counts pixels, padded axes and partial sums up to 2^29")
        return APPLICABLE

    def is_valid(self, problem: Conv, device: Device, config: Config) -> bool:
        return LineTiling(problem, device, config).fits

    def configs(self, problem: Conv, device: Device) -> list[Config]:
        """Few, as a first call ranks them all."""
        values = self.parameters
        channels = [count for count in values["tile_channels"] if count < 2 * max(16, problem.k)]
        pieces = least_padding(values["piece_bytes"], problem.output[2] * problem.element_bytes)[-2:]
        steps = [
            (piece_bytes, lines)
            for piece_bytes, lines in itertools.product(pieces, values["lines"])
            if piece_bytes * lines in STEP_BYTES and lines <= problem.output[1]
        ] or [(pieces[-1], 1 if pieces[-1] > 32 else 2)]
        points = itertools.product(channels, values["arrangement"], steps)
        every = [dict(zip(values, (*tile, *step), strict=True)) for *tile, step in points]
        return [config for config in every if self.is_valid(problem, device, config)] or super().configs(
            problem, device
        )

    def cost_us(self, problem: Conv, device: Device, config: Config) -> float:
        return LineTiling(problem, device, config).cost_us()

    def plan(self, problem: Conv, device: Device, config: Config) -> Plan:
        tiling, group_c = LineTiling(problem, device, config), problem.c // problem.groups
        counts = (
            "column_tiles",
            "row_tiles",
            "gemms",
            "pieces",
            "bands",
            "steps",
            "splits",
            "stages",
            "split_stride",
        )
        params = {
            "x": _x_param(tiling),
            "dy": _dy_param(tiling),
            "partials": Pointer("workspace"),
            "depths": problem.output[0],
            "group_c": group_c,
            "group_k": problem.k // problem.groups,
            "taps": problem.taps,
            **{name: getattr(tiling, name) for name in counts},
        }
        choices = {
            "wgmma_columns": tiling.columns,
            "width_taps": problem.filter[2],
            "width_stride": problem.stride[2],
            "width_dilation": problem.dilation[2] if problem.filter[2] > 1 else 1,
            "lines_stage_bytes": tiling.stage_bytes,
            **{name: getattr(tiling, name) for name in COMPILED_IN},
        }
        kernel, blocks = kernel_of("lines", problem, False, **choices), tiling.tiles * tiling.splits
        launch = Launch(kernel, (blocks, 1, 1), 128 * (1 + tiling.consumers), params, tiling.shared_bytes)
        modes = [(problem.taps, group_c), (group_c, 1), (problem.k, problem.taps * group_c)]
        partials = Partials(Pointer("workspace"), tiling.splits, tiling.split_stride, modes, True)
        return Plan(
            (launch, reduce_launch(problem, device, partials)), 4 * tiling.splits * tiling.split_stride
        )
