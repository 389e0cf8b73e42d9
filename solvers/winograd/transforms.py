"""A 3x3 layer as 16 GEMMs between transformed tiles, and the transforms' launches around them."""

from enum import IntEnum
from functools import lru_cache
from pathlib import Path

from solvers.direct.roles import Roles
from solvers.ops.conv import Conv
from solvers.plan import Kernel, Launch, Pointer, ceil_div, epilogue_params, round_up, type_macros

POINTS, TILE_STEP, THREADS = 16, 2, 256
TILES_MULTIPLE = 32  # so that channels first, each plane of points starts a line of the cache
_SOURCE = Path(__file__).with_name("winograd_transform.cu")


class Transform(IntEnum):
    B_TRANSPOSED, G, A, A_TRANSPOSED, G_TRANSPOSED = range(5)


def _tile_grid(problem: Conv) -> list[int]:
    """The rows and columns of an image's tiles, which cover y, or dx in backward-data."""
    return [ceil_div(size, TILE_STEP) for size in problem.shape(Roles(problem).result)[3:]]


def tile_count(problem: Conv) -> int:
    rows, columns = _tile_grid(problem)
    return round_up(problem.n * rows * columns, TILES_MULTIPLE)


@lru_cache(maxsize=16)
def gemms_of(problem: Conv) -> Conv:
    """A 1x1 layer with a group for each point, and a pixel for each tile.

    Backward-data is a forward layer over dy, whose filter is flipped and has c and k exchanged.
    """
    roles = Roles(problem)
    return Conv(
        direction="bwd-weights" if problem.direction == "bwd-weights" else "fwd",
        channels_last=problem.channels_last,
        n=1,
        c=POINTS * roles.sources_per_group,
        k=POINTS * roles.results_per_group,
        groups=POINTS,
        input=(tile_count(problem),),
        filter=(1,),
    )


def transform_launch(
    problem: Conv, operand: str, points_start: Pointer, low_start: Pointer | None = None
) -> Launch:
    """Moves between the GEMMs' x, w or y, and the tensor of the layer that stands for it.

    With `low_start`, the points are written as their high and low TF32 parts.
    """
    gemms, roles = gemms_of(problem), Roles(problem)
    name = {"x": roles.source, "w": "w", "y": roles.result}[operand]
    (images, channels, _, rows, columns), start = problem.shape(name), Pointer(name)
    image_stride, channel_stride, _, row_stride, column_stride = problem.strides(name)
    is_result, (first_row, first_column) = name == problem.result, (0, 0)
    if operand == "w":
        if roles.backward:
            start = Pointer(name, (row_stride + column_stride) * 2 * problem.element_bytes)
            row_stride, column_stride = -row_stride, -column_stride
            images, channels, image_stride, channel_stride = channels, images, channel_stride, image_stride
        transform, grid, tiles = Transform.G_TRANSPOSED if is_result else Transform.G, [1, 1], images
        points = {"tile_stride": channels, "channel_stride": 1, "point_stride": images * channels}
    else:
        transform, grid = Transform.A_TRANSPOSED if is_result else Transform.A, _tile_grid(problem)
        if operand == "x":
            transform = Transform.B_TRANSPOSED
            first_row, first_column = (pad - 2 if roles.backward else -pad for pad in problem.pad[1:])
        tiles, (_, step, _, _, tile_stride) = tile_count(problem), gemms.strides(operand)
        points = {"tile_stride": tile_stride, "channel_stride": step, "point_stride": channels * step}
    channels_are_inner = points["channel_stride"] == 1
    params = {
        "pixels": {
            "start": start,
            "image_stride": image_stride,
            "channel_stride": channel_stride,
            "row_stride": row_stride,
            "column_stride": column_stride,
            "images": images,
            "rows": rows,
            "columns": columns,
            "first_row": first_row,
            "first_column": first_column,
        },
        "points": {"start": points_start, "low_start": low_start, **points},
        "epilogue": epilogue_params(problem) if is_result else None,
        "threads": tiles * channels,
        "channels_are_inner": channels_are_inner,
        "inner": channels if channels_are_inner else tiles,
        "tile_rows": grid[0],
        "tile_columns": grid[1],
    }
    macros = type_macros(problem, finishes=is_result)
    kernel = Kernel.of(_SOURCE, transform=transform, splits=low_start is not None, **macros)
    return Launch(kernel, (ceil_div(tiles * channels, THREADS), 1, 1), THREADS, params)
