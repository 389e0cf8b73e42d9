"""Builds the emulator and the kernels with g++, and keeps the libraries on disk by content."""

import ctypes
import hashlib
import re
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from solvers.cuda.sources import source_files
from solvers.plan import Kernel
from tuner import settings

HOST_DIR = Path(__file__).parent / "host"
_COMMON_OPTIONS = (
    "-std=c++20 -shared -fPIC -pipe -fno-omit-frame-pointer -fno-strict-aliasing -fno-exceptions"
    " -fno-stack-protector -fcf-protection=none -fno-optimize-sibling-calls"
)
_RUNTIME_OPTIONS = "-O3 -march=native -fno-semantic-interposition -Wl,-Bsymbolic-functions"
# The sanitizers only plant calls, which memory.cpp answers.
_KERNEL_OPTIONS = (
    "-Og -w -fno-plt -fno-rtti -fno-gnu-unique -Wl,-Bsymbolic -fno-semantic-interposition -nodefaultlibs"
    " -fsanitize=kernel-address,alignment,bounds,integer-divide-by-zero"
    " -fno-sanitize-recover=alignment,bounds,integer-divide-by-zero"
    " --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0"
    " -gdwarf-4 -g1"  # in DWARF 5, addr2line can take the kernel's file for entry.cpp
)
_ENTRY = """
#include "cuda.h"
#include "{name}.cu"
extern "C" void emulator_entry(const void* params) {{ {name}(*static_cast<const Params*>(params)); }}
extern "C" const long emulator_limits[4] = {{sizeof(Params), {launch_bounds}}};
"""


def library_dir() -> Path:
    return settings.current().kernels.folder / "emulator"


def require_tools() -> None:
    if not (shutil.which("g++") and shutil.which("addr2line")):
        raise RuntimeError("the kernel emulator needs g++ and addr2line: install g++ and binutils")


def _host_files(*patterns: str) -> dict[str, str]:
    paths = sorted(path for pattern in patterns for path in HOST_DIR.glob(pattern))
    return {path.relative_to(HOST_DIR).as_posix(): path.read_text() for path in paths}


def _build(name: str, files: dict[str, str], options: list[str]) -> Path:
    """Compile the .cpp files among these texts into a library."""
    require_tools()
    digest = hashlib.sha256(repr((files, _COMMON_OPTIONS, options)).encode()).hexdigest()
    library = library_dir() / f"{name}-{digest[:24]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as folder:
            for file_name, text in files.items():
                Path(folder, file_name).parent.mkdir(parents=True, exist_ok=True)
                Path(folder, file_name).write_text(text, encoding="utf-8")
            units = [file_name for file_name in files if file_name.endswith(".cpp")]
            command = ["g++", *_COMMON_OPTIONS.split(), "-I.", "-o", "draft.so", *units, *options]
            compiler = subprocess.run(command, cwd=folder, capture_output=True, text=True)
            if compiler.returncode:
                raise AssertionError(f"g++ refuses {name}:\n{compiler.stderr[:6000]}")
            Path(folder, "draft.so").replace(library)
    return library


@cache
def runtime() -> ctypes.CDLL:
    """The threads, the checks and the primitives. Kernels find their symbols here."""
    files = _host_files("*.cpp", "machine.h", "primitives.h")
    files["processor.txt"] = re.sub(r"(?m)^(?!flags|Features).*\n", "", Path("/proc/cpuinfo").read_text())
    files["all.cpp"] = "".join(files.pop(name) for name in list(files) if name.endswith(".cpp"))
    library = ctypes.CDLL(str(_build("runtime", files, _RUNTIME_OPTIONS.split())), ctypes.RTLD_GLOBAL)
    library.run_launch.restype = ctypes.c_char_p
    return library


class HostKernel:
    """A kernel's unchanged source, with the host's versions of the PTX headers."""

    def __init__(self, kernel: Kernel, compute_capability: int) -> None:
        texts = source_files(kernel.source)
        files = {name: text for name, text in texts.items() if not name.startswith("ptx/")}
        self.text = "\n".join(files.values())
        bounds = re.search(rf"(?s)__launch_bounds__\((.*)\)\s*(?:void\s+)?{kernel.name}\s*\(", self.text)
        files |= _host_files("cuda.h", "primitives.h", "ptx/*.cuh")
        files["entry.cpp"] = _ENTRY.format(name=kernel.name, launch_bounds=bounds[1] if bounds else 1024)
        options = [*_KERNEL_OPTIONS.split(), *(f"-D{name}={value}" for name, value in kernel.constants)]
        if "__CUDA_ARCH__" in self.text:
            options.append(f"-D__CUDA_ARCH__={compute_capability}0")
        self._path = _build(kernel.name, files, [*options, "-lm"])
        runtime()
        library = ctypes.CDLL(str(self._path))
        self.entry = ctypes.cast(library.emulator_entry, ctypes.c_void_p).value
        limits = (ctypes.c_long * 4).in_dll(library, "emulator_limits")
        self.params_bytes, self.max_threads, blocks, _ = limits
        self.blocks_per_sm = blocks or 1

    def with_lines(self, report: str) -> str:
        """Turn each run of @offset in a report into the source lines of those calls."""

        def lines(match: re.Match[str]) -> str:
            addresses = [hex(int(offset)) for offset in match[0].split("@")[1:]]
            command = ["addr2line", "-i", "-s", "-e", str(self._path), *addresses]
            found = subprocess.check_output(command, text=True)
            return " at " + " < ".join(re.findall(r"\S+\.cuh?:\d+", found))

        return re.sub(r"(@\d+)+", lines, report)


host_kernel = cache(HostKernel)
