"""The table of number types. A new type is a row here, a row in element.cuh, and its kernel code."""

from typing import NamedTuple


class DType(NamedTuple):
    code: int  # the macro DTYPE of element.cuh
    element_bytes: int
    library_name: str  # in NumPy (with ml_dtypes), CuPy and PyTorch alike
    sum_dtype: str  # what its products are added in
    saturates_at: tuple[int, int] | None = None  # results beyond this range become its ends

    @property
    def is_integer(self) -> bool:
        return self.sum_dtype == "int32"

    @property
    def is_quantised(self) -> bool:
        """Too narrow for gradients, or to hold its own sums."""
        return self.element_bytes == 1


TYPES = {
    "fp32": DType(0, 4, "float32", "fp32"),
    "fp16": DType(1, 2, "float16", "fp32"),
    "bf16": DType(2, 2, "bfloat16", "fp32"),
    "int8": DType(3, 1, "int8", "int32", (-128, 127)),
    "int32": DType(4, 4, "int32", "int32"),
    "fp8": DType(5, 1, "float8_e4m3fn", "fp32", (-448, 448)),
}
# What x and w may hold. int32 only ever holds sums.
DTYPES = tuple(name for name in TYPES if name != "int32")
ELEMENT_BYTES = {name: dtype.element_bytes for name, dtype in TYPES.items()}
_SHORT_NAMES = {dtype.library_name: name for name, dtype in TYPES.items()}


def short_name(dtype: object) -> str:
    """Our name for a type of NumPy, CuPy or PyTorch, or else the library's own."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    return _SHORT_NAMES.get(name, name)
