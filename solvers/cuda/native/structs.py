"""The structs of replay.h, which explains them. ctypes keeps alive whatever a field is given."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_bool,
    c_char_p,
    c_int,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

MAX_DIMS, MAX_BUFFERS = 8, 16
POINTER_PATCH, TENSOR_MAP_PATCH, FLOAT_PATCH = range(3)
CALLBACK_FAILED, FIRST_CUBLAS_STATUS = -1, 10000


def struct(name: str, **members: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(members.items())})


def fields(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


def _status_of(pointer_count: int) -> Any:
    return CFUNCTYPE(c_int, *[c_void_p] * pointer_count)


def array(kind: Any, items: Any) -> Any:
    return (kind * len(items))(*items)


def with_functions(kind: Any, addresses: dict[str, int], **fields: Any) -> Any:
    """A struct whose function pointers are given as addresses."""
    types = dict(kind._fields_)
    return kind(**{name: types[name](address) for name, address in addresses.items()}, **fields)


Callback = CFUNCTYPE(c_bool, POINTER(c_uint64), c_void_p)
LaunchAttribute = struct("LaunchAttribute", id=c_uint64, value=c_uint32 * 16)  # CUlaunchAttribute
LaunchConfig = struct(
    "LaunchConfig",
    **fields(c_uint32 * 3, "grid block"),
    shared_bytes=c_uint32,
    stream=c_void_p,
    attributes=POINTER(LaunchAttribute),
    attribute_count=c_uint32,
)
Driver = struct(
    "Driver",
    primary_context=c_void_p,
    device=c_int,
    **fields(_status_of(1), "get_device push_context pop_context"),
    replace_address=_status_of(2),
    launch=_status_of(4),
    is_capturing=_status_of(2),
)
Patch = struct("Patch", **fields(c_int64, "at_bytes buffer offset_bytes kind"))
Launch = struct(
    "Launch",
    function=c_void_p,
    config=LaunchConfig,
    params=c_void_p,
    patches=POINTER(Patch),
    **fields(c_int64, "param_bytes patch_count"),
)
Gemm = struct(
    "Gemm",
    matmul=CFUNCTYPE(c_int, *[c_void_p] * 14, c_size_t, c_void_p),
    set_attribute=CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_size_t),
    **fields(c_void_p, "handle operation alpha beta a_layout b_layout result_layout algorithm"),
    **fields(
        c_int64, "a b added result bias workspace bias_attribute workspace_offset_bytes workspace_bytes"
    ),
)
Step = struct("Step", launch=POINTER(Launch), gemm=POINTER(Gemm), callback=Callback)
Program = struct("Program", driver=POINTER(Driver), steps=POINTER(Step), step_count=c_int64)
Shape = struct("Shape", **fields(c_int64, "dims dtype"), **fields(c_int64 * MAX_DIMS, "sizes strides"))
Array = struct("Array", **fields(c_int64, "buffer argument result is_updated"), shape=Shape)
Call = struct("Call", program=POINTER(Program), label=c_char_p, arrays=POINTER(Array), array_count=c_int64)
Entry = struct(
    "Entry",
    key=c_char_p,
    key_words=c_int64,
    calls=POINTER(Call) * 2,
    temporary=POINTER(Driver),
    **fields(c_int64, "served max_served users"),
    next=c_void_p,
)
