"""The C library replays real plans on a recording driver, under sanitizers, and Python does the same without
it."""

import ctypes
import logging
import os
import platform
import subprocess
import sys

import pytest

from solvers.buffers import BUFFERS
from solvers.cuda import native
from solvers.cuda.native import build, structs
from tests.solvers.cuda import recording
from tuner.torch import native as torch_native

TORCH_PROGRAM = """
import sys, torch
from solvers.cuda.native import build
build.binary_name = lambda sources: sys.argv[1 if sources == build.FOLDER else 2]  # absolute paths
import tuner
from tuner.runtime import table
table.MAX_ENTRIES = 4
tuner.torch.enable(force=True)
assert tuner.torch.native.linked()
for turn in range(12):
    x = torch.randn(2, 3, 4 + turn // 3, 8)[..., ::2].requires_grad_()
    w = torch.randn(3, 3, 3, 3, requires_grad=True)
    with tuner.options(only_solver="direct" if turn % 4 else None):
        y = torch.conv_transpose2d(torch.conv2d(x, w, w[:, 0, 0, 0]), w).sum()
        y = y + torch.conv2d(x.double(), w.double()).sum() + tuner.conv_forward(x.detach(), w.detach()).sum()
    y.backward()
    try:
        torch.conv2d(x[:, :2], w)
    except RuntimeError:
        pass
print("right")
"""


def library_path(name):
    return subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()


def run(arguments, pytestconfig, *preloaded):
    paths = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(pytestconfig.rootpath)]))
    environment = {"PYTHONPATH": paths, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    preload = f"LD_PRELOAD={' '.join(map(library_path, preloaded))}"
    # The thread sanitizer needs fixed addresses, on kernels that randomise many bits.
    fixed = ["setarch", platform.machine(), "-R"] if "libtsan.so" in preloaded else []
    command = [*fixed, "env", preload, sys.executable, *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "right\n"), done.stderr[-4000:]


@pytest.mark.parametrize(("sanitizer", "runtime"), [("address", "libasan.so"), ("thread", "libtsan.so")])
def test_real_plans_under_a_sanitizer(sanitizer, runtime, tmp_path, pytestconfig):
    flags = "-g", f"-fsanitize={sanitizer}", "-Wall", "-Werror"
    binaries = recording.build_recorder(tmp_path, *flags), build.build(build.FOLDER, tmp_path, *flags)
    run([recording.__file__, *binaries], pytestconfig, runtime)


def test_python_replays_the_same_data_alike(tmp_path, pytestconfig):
    run([recording.__file__, recording.build_recorder(tmp_path)], pytestconfig)


def test_pytorchs_calls_under_the_address_sanitizer(tmp_path, pytestconfig):
    folders, flags = (build.FOLDER, torch_native.FOLDER), ("-g", "-fsanitize=address", "-Wall", "-Werror")
    binaries = [build.build(folder, tmp_path, *flags) for folder in folders]
    run(["-c", TORCH_PROGRAM, *binaries], pytestconfig, "libasan.so", "libstdc++.so.6")


def test_python_reads_every_struct_as_the_compiler_does(tmp_path):
    kinds = [kind for kind in (*vars(structs).values(), torch_native.Operator) if hasattr(kind, "_fields_")]
    lines = [f'#include "{torch_native.FOLDER}/pytorch.c"']
    constants = {name: value for name, value in vars(structs).items() if type(value) is int}
    lines += [f'_Static_assert({name} == {value}, "");' for name, value in constants.items()]
    for kind in kinds:
        lines.append(f'_Static_assert(sizeof({kind.__name__}) == {ctypes.sizeof(kind)}, "");')
        for name, _ in kind._fields_:
            lines.append(
                f'_Static_assert(offsetof({kind.__name__}, {name}) == {getattr(kind, name).offset}, "");'
            )
    (source := tmp_path / "mirror.c").write_text("\n".join(lines))
    subprocess.run(["cc", "-fsyntax-only", f"-I{build.FOLDER}", source], check=True)
    assert len(kinds) > 10 and len(BUFFERS) <= structs.MAX_BUFFERS


def test_without_a_compiler_there_is_one_message(monkeypatch, caplog):
    monkeypatch.setenv("CC", "/no/compiler")
    monkeypatch.setattr(build, "binary_name", lambda sources: "absent.so")
    assert native.library.__wrapped__() is None
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "C compiler" in record.message
