"""What a solver hands back: the steps that compute a problem, as plain data without addresses."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from solvers.caching import cached_property
from solvers.dtypes import TYPES
from solvers.ops.conv import ACTIVATIONS, COMPILED_ACTIVATIONS, Conv


@dataclass(frozen=True)
class Scalar:
    """Stands for one of `Problem.scalars` in a `float` field of `struct Params`, until a call is bound."""

    name: str


@dataclass(frozen=True)
class Pointer:
    buffer: str
    offset_bytes: int = 0


@dataclass(frozen=True)
class TensorMap:
    """A TMA descriptor. Axes run from the contiguous one outwards, and what lies outside reads as zero.

    A tiled map copies `box` elements along each axis. An im2col map has corners, one for each spatial
    axis, and its `box` is (channels, pixels). Rows land swizzled over their own length.
    """

    pointer: Pointer
    element_bytes: int
    sizes: tuple[int, ...]
    strides_bytes: tuple[int, ...]  # of every axis but the first
    box: tuple[int, ...]
    lower_corner: tuple[int, ...] = ()
    upper_corner: tuple[int, ...] = ()
    pixel_steps: tuple[int, ...] = ()
    rounds_to_tf32: bool = False  # fp32 elements, to nearest, as they are copied

    @property
    def swizzle_bytes(self) -> int:
        return self.box[0] * self.element_bytes


@dataclass(frozen=True)
class Kernel:
    """A source file and its macros. The file defines `struct Params`, and a kernel named after the
    file that takes one by value."""

    source: Path
    constants: tuple[tuple[str, int], ...]

    @classmethod
    def of(cls, source: Path, **constants: int) -> "Kernel":
        """Names become upper-case macros. Only integers can reach a kernel's source."""
        return cls(source, tuple(sorted((name.upper(), int(value)) for name, value in constants.items())))

    @property
    def name(self) -> str:
        return self.source.stem

    @cached_property
    def _hash(self) -> int:
        """Each new shape looks its kernels up. Strings hash differently in the process that unpickles one."""
        return zlib.crc32(repr(self.constants).encode())

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Launch:
    """One kernel launch. It may start early, so the kernel calls `await_predecessor()` before it
    touches global memory."""

    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int
    params: Mapping[str, Any]  # by the names in `struct Params`: see solvers.cuda.params
    shared_bytes: int = 0
    cluster_blocks: int = 1


@dataclass(frozen=True)
class LibraryCall:
    """A step that a GPU library runs. It is bound with the GPU current."""

    def bind(self) -> Any:
        """A step of solvers.cuda.program: plain data, or a function of the addresses and a stream."""
        raise NotImplementedError


@dataclass(frozen=True)
class HostCall:
    """A step on the CPU. It gets NumPy arrays by buffer name, shaped as `Problem.shape` says, and among
    them the scalars that the call gives: the others keep their defaults."""

    run: Callable[[Mapping[str, Any]], None]


@dataclass(frozen=True)
class Plan:
    steps: tuple[Launch | LibraryCall | HostCall, ...]
    workspace_bytes: int = 0

    @property
    def kernels(self) -> tuple[Kernel, ...]:
        return tuple(step.kernel for step in self.steps if isinstance(step, Launch))


def element_constants(problem: Conv) -> dict[str, int]:
    """The macros that element.cuh needs."""
    dtypes = {"dtype": problem.dtype, "out_dtype": problem.out_dtype}
    return {macro: TYPES[dtype].code for macro, dtype in dtypes.items() if dtype}


def activation_code(problem: Conv) -> int:
    """The `Activation` of epilogue.cuh."""
    return (None, *ACTIVATIONS, "gain").index("gain" if problem.late_scale else problem.activation)


def has_channel_terms(problem: Conv) -> bool:
    """Whether kernels take scale and bias as fp32 `ChannelTerms`, and not the bias in the result's type."""
    return problem.scale or (problem.bias and problem.out_dtype is not None)


def epilogue_constants(problem: Conv) -> dict[str, int]:
    """The macros of epilogue.cuh. Most epilogues need none, and so share their binaries."""
    is_compiled_in = problem.activation in COMPILED_ACTIVATIONS or problem.late_scale
    macros = {
        "epilogue_scales": has_channel_terms(problem),
        "epilogue_activation": is_compiled_in and activation_code(problem),
        "epilogue_late_residual": problem.late_residual,
    }
    return {name: value for name, value in macros.items() if value}


def type_macros(problem: Conv, finishes: bool) -> dict[str, int]:
    """Of a kernel of the problem's types. Only the one that `finishes` the sums needs the epilogue's."""
    return element_constants(problem) | (epilogue_constants(problem) if finishes else {})


def per_channel(buffer: str, dtype: str | None) -> dict[str, Pointer | None] | None:
    """The `PerChannel` of channel_terms.cuh. A buffer without a type is absent."""
    fp32, half = (Pointer(buffer), None) if dtype == "fp32" else (None, Pointer(buffer))
    return {"fp32": fp32, "half": half} if dtype else None


def epilogue_params(problem: Conv) -> dict[str, Any]:
    """The `Epilogue` of epilogue.cuh."""
    channels = None
    if has_channel_terms(problem):
        channels = dict.fromkeys(("scale", "bias", "mean", "variance", "norm_bias", "epsilon"))
        for name in channels.keys() & problem.inputs:
            channels[name] = per_channel(name, problem.operand_dtype(name))
    slope = Scalar("negative_slope") if problem.activation == "leaky_relu" else None
    return {
        "bias": Pointer("bias") if problem.bias and not channels else None,
        "residual": Pointer("residual") if problem.residual else None,
        "activation": activation_code(problem),
        "negative_slope": Scalar("gain") if problem.late_scale else slope,
        "channels": channels,
    }


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size
