"""Compiles kernels with NVRTC, which needs no GPU, and keeps the binaries on disk by content."""

import contextlib
import hashlib
import logging
import os
import uuid
from functools import cache
from pathlib import Path
from typing import Any

from solvers.cuda.sources import source_files
from solvers.plan import Kernel

_log = logging.getLogger("convtune")
_DIGEST_BYTES = hashlib.sha256().digest_size


class CompileError(RuntimeError):
    """NVRTC refused a kernel. The message holds its log."""


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise CompileError(f"NVRTC failed: {result[0].name}")
    return result[1] if len(result) == 2 else result[1:]


@cache
def nvrtc_version() -> str:
    from cuda.bindings import nvrtc

    return ".".join(map(str, _checked(nvrtc.nvrtcVersion())))


def _options(kernel: Kernel, architecture: str) -> list[str]:
    macros = (f"-D{name}={value}" for name, value in kernel.constants)
    # NVRTC's own cache would start the driver, and store every binary a second time.
    return [f"-arch={architecture}", "-std=c++17", "-default-device", "--no-cache", *macros]


def compile_kernel(kernel: Kernel, architecture: str, *extra_options: str) -> tuple[bytes, str]:
    """The cubin and the compiler's log. Threads can compile side by side."""
    from cuda.bindings import nvrtc

    (name, text), *headers = [(n.encode(), t.encode()) for n, t in source_files(kernel.source).items()]
    names, texts = [n for n, _ in headers], [t for _, t in headers]
    options = [option.encode() for option in (*_options(kernel, architecture), *extra_options)]
    program = _checked(nvrtc.nvrtcCreateProgram(text, name, len(headers), texts, names))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)) + 1)
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        message = log.rstrip(b"\0").decode(errors="replace")
        if status:
            raise CompileError(f"{kernel.name} does not compile for {architecture}: {status.name}\n{message}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin, message
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _source_digest(source: Path) -> str:
    return hashlib.sha256(repr(source_files(source)).encode()).hexdigest()


class KernelCache:
    """A folder of binaries. An entry starts with its own checksum, so a damaged one is rebuilt."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._warned = False

    def path(self, kernel: Kernel, architecture: str) -> Path:
        identity = repr((_source_digest(kernel.source), _options(kernel, architecture), nvrtc_version()))
        return self.folder / f"{kernel.name}-{hashlib.sha256(identity.encode()).hexdigest()[:32]}.bin"

    def contains(self, kernel: Kernel, architecture: str) -> bool:
        return os.path.exists(self.path(kernel, architecture))

    def cubin(self, kernel: Kernel, architecture: str) -> bytes:
        """The stored binary, compiled first if need be."""
        path = self.path(kernel, architecture)
        with contextlib.suppress(OSError):
            entry = path.read_bytes()
            if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
                return entry[_DIGEST_BYTES:]
        cubin, _ = compile_kernel(kernel, architecture)
        self._store(path, hashlib.sha256(cubin).digest() + cubin)
        return cubin

    def _store(self, path: Path, entry: bytes) -> None:
        draft = path.with_suffix(f".{uuid.uuid4().hex}.tmp")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(entry)
            draft.replace(path)
        except OSError as error:
            with contextlib.suppress(OSError):
                draft.unlink()
            if not self._warned:
                _log.warning("cannot write the kernel cache, so kernels will be compiled again: %s", error)
            self._warned = True
