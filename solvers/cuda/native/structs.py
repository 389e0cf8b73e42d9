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

MAX_DIMS, MAX_BUFFERS = 5, 16
CALLBACK_FAILED, FIRST_CUBLAS_STATUS = -1, 10000


def _struct(name: str, **fields: Any) -> Any:
    return type(name, (Structure,), {"_fields_": list(fields.items())})


def _each(kind: Any, names: str) -> dict[str, Any]:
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
LaunchAttribute = _struct("LaunchAttribute", id=c_uint64, value=c_uint32 * 16)  # CUlaunchAttribute
LaunchConfig = _struct(
    "LaunchConfig",
    **_each(c_uint32 * 3, "grid block"),
    shared_bytes=c_uint32,
    stream=c_void_p,
    attributes=POINTER(LaunchAttribute),
    attribute_count=c_uint32,
)
Driver = _struct(
    "Driver",
    primary_context=c_void_p,
    device=c_int,
    **_each(_status_of(1), "get_device push_context pop_context"),
    replace_address=_status_of(2),
    launch=_status_of(4),
    is_capturing=_status_of(2),
)
Patch = _struct("Patch", **_each(c_int64, "at_bytes buffer offset_bytes is_tensor_map"))
Launch = _struct(
    "Launch",
    function=c_void_p,
    config=LaunchConfig,
    params=c_void_p,
    patches=POINTER(Patch),
    **_each(c_int64, "param_bytes patch_count"),
)
Gemm = _struct(
    "Gemm",
    matmul=CFUNCTYPE(c_int, *[c_void_p] * 14, c_size_t, c_void_p),
    set_attribute=CFUNCTYPE(c_int, c_void_p, c_int, c_void_p, c_size_t),
    **_each(c_void_p, "handle operation alpha beta a_layout b_layout result_layout algorithm"),
    **_each(c_int64, "a b added result bias workspace bias_attribute workspace_offset_bytes workspace_bytes"),
)
Step = _struct("Step", launch=POINTER(Launch), gemm=POINTER(Gemm), callback=Callback)
Program = _struct("Program", driver=POINTER(Driver), steps=POINTER(Step), step_count=c_int64)
Shape = _struct("Shape", **_each(c_int64, "dims dtype"), **_each(c_int64 * MAX_DIMS, "sizes strides"))
Input = _struct("Input", **_each(c_int64, "argument buffer"), copy=Shape)
Call = _struct(
    "Call",
    program=POINTER(Program),
    inputs=POINTER(Input),
    label=c_char_p,
    **_each(c_int64, "input_count result_buffer workspace_buffer"),
    **_each(Shape, "result workspace"),
)
Entry = _struct(
    "Entry",
    key=c_char_p,
    key_words=c_int64,
    calls=POINTER(Call) * 2,
    provisional=POINTER(Driver),
    **_each(c_int64, "served most_served users"),
    next=c_void_p,
)
