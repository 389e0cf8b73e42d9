"""Makes sure that .venv holds this checkout with some extras: `environment.py EXTRA...`.

It picks the CUDA extra and the PyTorch that fit the driver, prints only to stderr, and needs only the
standard library.
"""

import ctypes
import fcntl
import hashlib
import importlib.util
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
INSTALLED = VENV / "convtune-installed"  # the checkout's fingerprint, then its installed extras
UNFINISHED = VENV / "convtune-unfinished"  # there while this script builds the environment from nothing


def driver_cuda_version() -> int:
    """The newest CUDA that the driver runs, such as 12080 for 12.8, or 0."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value


def cuda_extras(cuda_version: int) -> set[str]:
    if 0 < cuda_version < 12000:
        print("The NVIDIA driver is older than CUDA 12, so convtune will use the CPU.", file=sys.stderr)
    return {f"cuda{min(cuda_version // 1000, 13)}"} if cuda_version >= 12000 else set()


def torch_pins(extras: set[str]) -> list[str]:
    """The release that the tests run with. A PyTorch that the developer has installed stays."""
    if "torch" not in extras or any(VENV.glob("lib/*/site-packages/torch-*.dist-info")):
        return []
    # The default builds from 2.11 on need a driver for CUDA 13.
    return ["torch==2.10.0" if "cuda12" in extras else "torch==2.13.0"]


def fingerprint() -> str:
    return hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()


def is_ready(extras: set[str]) -> bool:
    if not (PYTHON.exists() and INSTALLED.exists()):
        return False
    return extras | {fingerprint()} <= set(INSTALLED.read_text().split())


def install(extras: set[str], lock_descriptor: int) -> None:
    print(f"Setting up {VENV} with the extras {', '.join(sorted(extras))} ...", file=sys.stderr)
    if UNFINISHED.exists() or not PYTHON.exists():
        UNFINISHED.touch()
        for folder in ("bin", "lib"):
            shutil.rmtree(VENV / folder, ignore_errors=True)
        # Debian's Python has pip without ensurepip.
        venv.create(VENV, symlinks=True, with_pip=importlib.util.find_spec("ensurepip") is not None)
    INSTALLED.unlink(missing_ok=True)
    pip = [PYTHON if PYTHON.with_name("pip").exists() else sys.executable, "-m", "pip"]
    target = [] if pip[0] == PYTHON else ["--python", PYTHON]
    wanted = [*torch_pins(extras), "--editable", f".[{','.join(sorted(extras))}]"]
    subprocess.run(
        [*pip, *target, "install", "--quiet", "--disable-pip-version-check", *wanted],
        cwd=ROOT,
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        pass_fds=[lock_descriptor],  # if this script is killed, pip still holds the lock
        check=True,
    )
    UNFINISHED.unlink(missing_ok=True)
    INSTALLED.write_text(" ".join([fingerprint(), *sorted(extras)]))


def main() -> None:
    # The tests compile kernels. A CUDA extra brings the NVRTC that its driver can load the output of.
    without_driver = {"nvrtc"} if "dev" in sys.argv else set()
    extras = {*sys.argv[1:], *(cuda_extras(driver_cuda_version()) or without_driver)}
    if is_ready(extras):
        return
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"convtune needs Python 3.11 or later, not {sys.version.split()[0]}: name one in PYTHON.")
    VENV.mkdir(exist_ok=True)
    with (VENV / "convtune-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_ready(extras):
            install(extras, lock.fileno())


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Cannot set up {VENV}: {error}")
