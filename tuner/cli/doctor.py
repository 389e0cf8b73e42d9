"""`convtune doctor`. Each check gives a description, or raises `_Note` or the error that it met."""

import ctypes
import os
import platform
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import typer

import tuner
from perfdb.snapshot import reading
from solvers import registry
from solvers.cuda import native
from solvers.cuda.compiler import nvrtc_target, nvrtc_version
from solvers.cuda.driver import allows_early_launch, checked, driver_version, gpu_count, probe_device
from solvers.device import CPU
from solvers.plugins import ENTRY_POINT_GROUP
from tuner import settings
from tuner.cli.common import DbOption, JsonOption
from tuner.cli.output import EXIT_FAILED, explained, print_table
from tuner.select.records import ships_records_for
from tuner.tuning.measure import measure

_OLDEST_TORCH = "2.9"
_TRIAL_KEY = "fwd-fp32-NCHW-n1-c4-k4-g1-i8x8-f3x3-p1x1-s1x1-d1x1"


class _Note(Exception):
    """Worth knowing, but convtune works."""


def _has_driver() -> bool:
    """Asked without cuda-bindings, whose absence is a finding of its own."""
    try:
        return bool(ctypes.CDLL("libcuda.so.1"))
    except OSError:
        return False


def _driver() -> str:
    if not _has_driver():
        raise _Note("none, so convtune uses the CPU")
    from cuda.bindings import driver

    version = "CUDA {}.{}".format(*driver_version())
    if driver_version() < (12, 0):
        raise RuntimeError(f"{version} is too old: convtune needs a driver for CUDA 12 or later")
    if (started := driver.cuInit(0))[0] == driver.CUresult.CUDA_ERROR_NO_DEVICE:
        raise _Note(f"{version}, but no GPU is visible, so convtune uses the CPU: see CUDA_VISIBLE_DEVICES")
    checked(started)
    return version


def _gpu(ordinal: int) -> str:
    device = probe_device(ordinal)
    is_translated = nvrtc_target(device.architecture) != device.architecture
    lacks_early_launch = device.compute_capability >= 90 and not allows_early_launch(ordinal)
    notes = {
        "the driver translates its kernels, as NVRTC is older": is_translated,
        "the tensor-core kernels need sm_80": device.compute_capability < 80,
        "early launches need a driver for CUDA 12.3": lacks_early_launch,
        "no tuned records ship for it": not ships_records_for(device),
    }
    description = f"{device.name}, {device.architecture}, {device.sm_count} SMs"
    if any(notes.values()):
        raise _Note("; ".join([description, *filter(notes.get, notes)]))
    return description


def _nvrtc() -> str:
    nvrtc_target("sm_80")  # refuses an NVRTC that is too old
    major = int(nvrtc_version().split(".")[0])
    if gpu_count() and major > driver_version()[0]:
        raise RuntimeError(f"the driver cannot load CUDA {major} kernels: update it, or use the cuda12 extra")
    return f"{nvrtc_version()}, through cuda-bindings {import_module('cuda.bindings').__version__}"


def _cublas() -> str:
    from nvmath.bindings import cublasLt

    version = cublasLt.get_version()
    return f"{version // 10000}.{version // 100 % 100}.{version % 100}"


def _cuda_library(check: Callable[[], str]) -> str:
    """Only a machine with a driver needs it."""
    try:
        return check()
    except (ImportError, RuntimeError) as error:
        if _has_driver():
            raise
        raise _Note(f"not needed without a GPU ({error})") from None


def _optional(name: str) -> Any:
    if not find_spec(name):
        raise _Note("not installed")
    return import_module(name)


def _torch() -> str:
    torch = _optional("torch")
    if torch.__version__ < _OLDEST_TORCH:  # it compares as a version, not as text
        raise RuntimeError(f"{torch.__version__} is too old: tuner.torch needs {_OLDEST_TORCH} or later")
    if gpu_count() and not torch.cuda.is_available():
        raise RuntimeError(f"{torch.__version__} cannot use the GPU: install a build that fits the driver")
    return f"{torch.__version__}, " + (f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU only")


def _c_library() -> str:
    if not native.library():
        raise _Note("not built, so calls cost the host more: install a C compiler")
    if "torch" in sys.modules and not import_module("tuner.torch.native").linked():
        raise _Note("built, but it does not fit this PyTorch, so calls with tensors cost the host more")
    return "built"


def _plugins() -> str:
    loaded = {type(solver) for solver in registry.all_solvers().values()}
    offered = entry_points(group=ENTRY_POINT_GROUP)
    for entry_point in offered:
        try:
            cause = "" if entry_point.load() in loaded else "see the warning above"
        except Exception as error:
            cause = explained(error)
        if cause:
            raise RuntimeError(f"{entry_point.name} ({entry_point.value}) is left out: {cause}")
    return ", ".join(sorted(offered.names)) or "none"


def _settings() -> str:
    chosen = vars(settings.current()).items()
    return ", ".join(f"{name} {value}" for name, value in chosen if not isinstance(value, Path | None))


def _writable(folder: Path, description: str, loss: str) -> str:
    """A folder that is there and read-only is how a deployment runs. One that cannot be made is a mistake."""
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return description
    if os.path.isdir(folder):
        raise _Note(f"{description}; it is read-only, so {loss}")
    raise OSError(f"the folder {folder} cannot be made in {nearest}, so {loss}")


def _database() -> str:
    path, contents = settings.current().db, "not there yet; `convtune tune` makes it"
    if os.path.lexists(path):
        with reading(path) as snapshot:
            if damage := snapshot.damage():
                raise OSError(f"{path} is corrupt: {damage}")
            counts = [f"{len(snapshot.keys(name))} problem(s) for {name}" for name in snapshot.devices()]
        contents = ", ".join(counts) or "empty"
        if not os.access(path, os.W_OK):
            raise _Note(f"{path}: {contents}; it is read-only, so tuning cannot be stored")
    return _writable(path.absolute().parent, f"{path}: {contents}", "tuning cannot be stored")


def _cache() -> str:
    cache = settings.current().kernels
    sizes_bytes = [size_bytes for _, size_bytes, _ in cache.entries()]
    description = f"{cache.folder}: {len(sizes_bytes)} kernel(s), {sum(sizes_bytes) / 2**20:.1f} MiB"
    return _writable(cache.folder, description, "each process compiles new kernels again")


def _trial() -> str:
    """One small layer goes the whole way: a worker process, the compiler, a launch and the reference."""
    ordinal, device = (0, probe_device(0)) if gpu_count() else (None, CPU)
    problem, solver = tuner.Problem.from_key(_TRIAL_KEY), registry.all_solvers()["direct"]
    (trial,) = measure([(problem, solver, solver.default_config(problem, device))], ordinal, timed=False)
    if trial.outcome != "ok":
        raise RuntimeError(f"{trial.outcome} on {device.name}: {trial.detail}")
    return f"a small layer came out right on {device.name}"


def _findings() -> Iterator[dict[str, str]]:
    place = f"Python {platform.python_version()}, in {Path(tuner.__file__).parents[1]}"
    checks: dict[str, Callable[[], str]] = {
        "convtune": lambda: f"{tuner.__version__}, on {place}",
        "driver": _driver,
        **{f"gpu {ordinal}": partial(_gpu, ordinal) for ordinal in range(gpu_count())},
        "nvrtc": partial(_cuda_library, _nvrtc),
        "cublaslt": partial(_cuda_library, _cublas),
        "cupy": lambda: _optional("cupy").__version__,
        "torch": _torch,
        "c library": _c_library,
        "plug-ins": _plugins,
        "settings": _settings,
        "database": _database,
        "cache": _cache,
        "trial": _trial,
    }
    for name, check in checks.items():
        try:
            status, detail = "ok", check()
        except _Note as note:
            status, detail = "note", str(note)
        except Exception as error:  # whatever a broken library raises is the finding
            status, detail = "error", explained(error)
        yield {"check": name, "status": status, "detail": " ".join(detail.split())}


def doctor(db: DbOption = None, as_json: JsonOption = False) -> None:
    """Show the driver, GPUs, libraries, database and cache, and name what is wrong."""
    findings = list(_findings())
    print_table(findings, as_json)
    if any(finding["status"] == "error" for finding in findings):
        raise typer.Exit(EXIT_FAILED)
