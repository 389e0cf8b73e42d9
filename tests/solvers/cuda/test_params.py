"""The host's reading of `struct Params`, and the compiler's check of it."""

import struct

import pytest

from solvers import Kernel, Launch, Pointer
from solvers.cuda import compiler
from solvers.cuda.compiler import CompileError, compile_kernel
from solvers.cuda.params import pack_params
from solvers.plan import Scalar

SOURCE = """
#include "divisor.cuh"
struct Inner {{ int a; {inner} }};
struct Params {{ {fields} }};
extern "C" __global__ void kernel(const Params p) {{ *(volatile int*)p.x = sizeof(p); }}
"""
FIELDS = (
    "int n; /* int old; */ const float *x, slope; Divisor by, each[2]; Inner inner[2]; i64 far; u32 few[3];"
)


@pytest.fixture
def kernel(tmp_path):
    def write(fields=FIELDS, inner=""):
        (tmp_path / "kernel.cu").write_text(SOURCE.format(fields=fields, inner=inner))
        return Kernel.of(tmp_path / "kernel.cu")

    return write


def test_each_kind_of_field_lands_where_the_compiler_has_it(kernel, monkeypatch):
    pytest.importorskip("cuda.bindings.nvrtc")
    values = {"n": None, "x": Pointer("x"), "slope": Scalar("negative_slope"), "by": 3, "each": [None, 1]}
    values |= {"inner": [{"a": -1}], "far": -(2**40), "few": (7, 8)}
    packed = pack_params(Launch(written := kernel(), (1, 1, 1), 32, values), {"negative_slope": 0.5})
    by_three, by_one = (3, 2**32 // 3 + 1, 2), (1, 1, 0)
    assert packed.data == struct.pack("<16xf3I12x3Ii4xq2I8x", 0.5, *by_three, *by_one, -1, -(2**40), 7, 8)
    assert packed.pointers == [(8, Pointer("x"))]
    with_assertions = compile_kernel(written, "sm_80")
    monkeypatch.setattr(compiler, "layout_assertions", lambda source: "")
    assert compile_kernel(written, "sm_80") == with_assertions


@pytest.mark.parametrize(
    ("fields", "inner", "misread"),
    [
        ("int* x; int a, b __attribute__((aligned(8))), c;", "", None),
        ("int* x; int sizes[2 * 2];", "", None),
        ("int* x; int a;\n#if 0\nint b;\n#endif\n", "", None),
        ("int* x; Inner inner[2];", "int\n#ifdef WIDE\n*\n#endif\nb;", r"packs inner\[0\].b as 8 bytes"),
    ],
)
def test_a_misread_struct_is_never_launched(kernel, fields, inner, misread):
    pytest.importorskip("cuda.bindings.nvrtc")
    written = kernel(fields, inner)
    if misread:
        with pytest.raises(CompileError, match=misread):
            compile_kernel(written, "sm_80")
    else:
        with pytest.raises(ValueError, match=r"literal length|holds only fields"):
            pack_params(Launch(written, (1, 1, 1), 32, {}))
