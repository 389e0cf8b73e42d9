"""Compiles kernels with NVRTC, which needs no GPU, and keeps the binaries on disk by content."""

import contextlib
import hashlib
import logging
import os
import re
import uuid
from functools import cache, lru_cache, partial
from pathlib import Path

from solvers.cuda.driver import checked
from solvers.cuda.locks import exclusive
from solvers.cuda.params import layout_assertions
from solvers.cuda.sources import source_files
from solvers.plan import Kernel

DEFAULT_LIMIT_BYTES = 2**30
OLDEST_NVRTC = (12, 6)
_OPTIONS = ("-std=c++17", "-default-device")
_OWN_FILE = re.compile(r"\w+-[0-9a-f]{32}\.(bin|[0-9a-f]{32}\.tmp)")
_log = logging.getLogger("convtune")
_DIGEST_BYTES = hashlib.sha256().digest_size
_compiling_pids: list[int] = []  # one for each compile under way; a fork inherits its parent's


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message holds its log."""


_checked = partial(checked, error=CompileError)


@cache
def _nvrtc_release() -> tuple[int, int]:
    from cuda.bindings import nvrtc

    return _checked(nvrtc.nvrtcVersion())


def nvrtc_version() -> str:
    return ".".join(map(str, _nvrtc_release()))


@cache
def nvrtc_target(architecture: str) -> str:
    """What this NVRTC compiles for, for such a GPU. Raises CompileError if there is nothing.

    For a GPU that is newer than NVRTC, that is the PTX of an older one, which the driver translates.
    """
    from cuda.bindings import nvrtc

    if _nvrtc_release() < OLDEST_NVRTC:
        raise CompileError(f"NVRTC {nvrtc_version()} is too old: convtune needs 12.6 or later")
    capability = int(architecture.removeprefix("sm_").removesuffix("a"))
    known = _checked(nvrtc.nvrtcGetSupportedArchs())
    if capability < min(known):
        raise CompileError(
            f"NVRTC {nvrtc_version()} compiles for sm_{min(known)} and later, and this GPU is {architecture}:"
            " older GPUs need CUDA 12, from convtune's cuda12 extra"
        )
    nearest = max(target for target in known if target <= capability)
    return architecture if nearest == capability else f"compute_{nearest}"


def compile_kernel(kernel: Kernel, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """The cubin (or PTX, see `nvrtc_target`) and the compiler's log. Threads can compile side by side."""
    from cuda.bindings import nvrtc

    if set(_compiling_pids) - {os.getpid()}:  # NVRTC's own locks may be held for good
        raise CompileError(
            "this process was forked during a compile, and NVRTC could hang in it:"
            " call tuner.wait() before forking, or start processes with 'spawn'"
        )
    (name, text), *headers = [(n.encode(), t.encode()) for n, t in source_files(kernel.source).items()]
    text += layout_assertions(kernel.source).encode()
    names, texts = [n for n, _ in headers], [t for _, t in headers]
    target = nvrtc_target(architecture)
    options = [f"-arch={target}", *_OPTIONS, *(f"-D{macro}={value}" for macro, value in kernel.constants)]
    if Path(__file__).parents[1] in kernel.source.parents:  # a plug-in may need the headers that this omits
        options.append("--minimal")
    if _nvrtc_release() >= (12, 9):  # its own cache would start the driver, and store each binary again
        options.append("--no-cache")
    encoded = [option.encode() for option in (*options, *extra_options)]
    program = _checked(nvrtc.nvrtcCreateProgram(text, name, len(headers), texts, names))
    _compiling_pids.append(os.getpid())
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)) + 1)
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        message = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"{kernel.name} does not compile for {architecture}: {status.name}\n{message}")
        kind = "CUBIN" if target == architecture else "PTX"
        image = bytes(_checked(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)))
        _checked(getattr(nvrtc, f"nvrtcGet{kind}")(program, image))
        return image, message
    finally:
        nvrtc.nvrtcDestroyProgram(program)
        _compiling_pids.remove(os.getpid())


@cache
def _source_digest(source: Path) -> str:
    return hashlib.sha256(repr(source_files(source)).encode()).hexdigest()


@lru_cache(maxsize=4096)
def _entry_path(folder: Path, kernel: Kernel, architecture: str) -> Path:
    identity = _source_digest(kernel.source), kernel.constants, architecture, _OPTIONS, nvrtc_version()
    return folder / f"{kernel.name}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}.bin"


class KernelCache:
    """A folder of binaries. An entry starts with its own checksum, so a damaged one is rebuilt.

    Beyond `limit_bytes`, the entries that were read least recently go. None means no limit.
    """

    def __init__(self, folder: Path, limit_bytes: int | None = DEFAULT_LIMIT_BYTES) -> None:
        self.folder = folder
        self.limit_bytes = limit_bytes
        self._room_bytes = 0  # what may be stored before the folder is measured again
        self._unstored: dict[Path, bytes] = {}

    def path(self, kernel: Kernel, architecture: str) -> Path:
        return _entry_path(self.folder, kernel, architecture)

    def contains(self, kernel: Kernel, architecture: str) -> bool:
        """Whether `cubin` would need no compiler, unless the entry turns out damaged."""
        path = self.path(kernel, architecture)
        return path in self._unstored or os.path.exists(path)

    def cubin(self, kernel: Kernel, architecture: str) -> bytes:
        """The stored binary, compiled first if need be, and only once however many want it."""
        path = self.path(kernel, architecture)
        if cubin := self._read(path):
            return cubin
        with exclusive(path.with_suffix(".lock")):
            if not (cubin := self._read(path)):
                cubin, _ = compile_kernel(kernel, architecture)
                self.store(path, cubin)
        return cubin

    def entries(self) -> list[tuple[float, int, Path]]:
        """(time of last use, bytes, path) of the cache's own files, oldest first."""
        found = []
        with contextlib.suppress(OSError):
            for name in filter(_OWN_FILE.fullmatch, os.listdir(self.folder)):
                with contextlib.suppress(OSError):  # another process has just removed it
                    status = (path := self.folder / name).stat()
                    found.append((status.st_mtime, status.st_size, path))
        return sorted(found)

    def _read(self, path: Path) -> bytes | None:
        try:
            entry = path.read_bytes()
        except OSError:
            entry = b""
        if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() != entry[:_DIGEST_BYTES]:
            return self._unstored.get(path)
        with contextlib.suppress(OSError):
            os.utime(path)  # many file systems keep no access times
        return entry[_DIGEST_BYTES:]

    def store(self, path: Path, cubin: bytes) -> None:
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            self._room_bytes -= draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
            draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if not self._unstored:
                _log.warning("cannot write the kernel cache, so kernels will be compiled again: %s", error)
            self._unstored[path] = cubin
        if self._room_bytes < 0 and self.limit_bytes is not None:
            self._trim(self.limit_bytes, path)

    def _trim(self, limit_bytes: int, newest: Path) -> None:
        """Leave a tenth of the limit free, so that a large folder is seldom listed."""
        entries, self._room_bytes = self.entries(), limit_bytes // 10
        excess_bytes = sum(size for _, size, _ in entries) + self._room_bytes - limit_bytes
        for _, size_bytes, path in entries:
            if excess_bytes > 0 and path != newest:
                with contextlib.suppress(OSError):
                    path.unlink(missing_ok=True)
                    excess_bytes -= size_bytes
