"""The table of a convolution's operands. A new operand is a row here, and its kernel code."""

from typing import Literal, NamedTuple

# Which of x, w and y each direction writes.
RESULTS = {"fwd": "y", "bwd-data": "x", "bwd-weights": "w"}
DIRECTIONS = tuple(RESULTS)


class Operand(NamedTuple):
    # Shaped as x, w or y, as whichever of them is the result, or with one value for each result channel.
    shape: Literal["x", "w", "y", "result", "channels"]
    dtype_field: str  # the attribute of a `Conv` that names its type
    # Then a `Conv` has a flag of the operand's name, which is also a suffix of its key.
    is_optional: bool = False


# A run gives one address for each row, in this order. Plug-ins may count on it, so new rows go last.
# Buffers that are no operand of a `Conv` have no description.
_ROWS: dict[str, Operand | None] = {
    "x": Operand("x", "dtype"),
    "w": Operand("w", "dtype"),
    "y": Operand("y", "result_dtype"),
    "bias": Operand("channels", "bias_dtype", is_optional=True),
    "residual": Operand("result", "result_dtype", is_optional=True),
    "workspace": None,  # 256-byte aligned, and holds anything at the start
    "scale": Operand("channels", "scale_dtype", is_optional=True),
    # What solvers.norm makes a scale and a bias from.
    "norm_weight": None,
    "norm_bias": None,
    "mean": None,
    "variance": None,
}
BUFFERS = tuple(_ROWS)
OPERANDS = {name: row for name, row in _ROWS.items() if row}
OPTIONAL_OPERANDS = tuple(name for name, row in OPERANDS.items() if row.is_optional)
# The numbers that a call may give, with their defaults.
SCALARS = {"negative_slope": 0.01, "epsilon": 1e-5}
