"""One convolution as a frozen value, and its canonical key."""

import contextlib
import math
import operator
import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

from solvers.buffers import BUFFERS, DIRECTIONS, OPERANDS, OPTIONAL_OPERANDS, RESULTS, SCALARS
from solvers.caching import cached_property
from solvers.device import Device
from solvers.dtypes import DTYPES, TYPES
from solvers.ops import conv_position
from solvers.problem import FULL_ALIGNMENT_BYTES, MAX_ELEMENTS, MAX_SIZE, Problem, whole_number

ACTIVATIONS = ("relu", "relu6", "silu", "gelu", "hardswish", "leaky_relu", "gelu_tanh")
# Kernels choose among the others at run time. Each of these is compiled in, so the rest carry none of it.
COMPILED_ACTIVATIONS = ("hardswish", "leaky_relu", "gelu_tanh")
# Flags that put a step last in the epilogue. Each is a suffix of the key, without its underscore.
LATE_STEPS = ("late_residual", "late_scale")
# A solver is only offered a convolution with one of these if it lists the name in `understands`.
OPTIONAL_FEATURES = frozenset(
    {"scale", "out_dtype", "transposed_epilogue", "fp8", *COMPILED_ACTIVATIONS, *LATE_STEPS}
)
MAX_INT8_TERMS = (2**31 - 1) // 128**2
# What a product in this type costs, in 16-bit products. Exact fp32 takes three in TF32.
_PRODUCT_COSTS = {"tf32": 2, "fp32": 6}

_AXES = r"\d{1,12}(?:x\d{1,12}){1,2}"
_KEY = re.compile(
    rf"(?P<direction>{'|'.join(DIRECTIONS)})-(?P<dtype>{'|'.join(DTYPES)})-(?P<layout>NCD?HW|ND?HWC)"
    r"-n(?P<n>\d{1,12})-c(?P<c>\d{1,12})-k(?P<k>\d{1,12})-g(?P<groups>\d{1,12})"
    rf"-i(?P<input>{_AXES})-f(?P<filter>{_AXES})-p(?P<pad>{_AXES})-s(?P<stride>{_AXES})"
    rf"-d(?P<dilation>{_AXES})(?:-o(?P<output>{_AXES}))?"
    rf"{''.join(f'(?P<{name}>-{name})?' for name in OPTIONAL_OPERANDS)}"
    rf"(?:-(?P<activation>{'|'.join(ACTIVATIONS)}))?(?P<late_residual>-lateresidual)?"
    r"(?P<late_scale>-latescale)?"
    rf"(?:-out(?P<out_dtype>{'|'.join(DTYPES)}))?"
    r"(?P<tf32>-tf32)?(?P<deterministic>-deterministic)?"
    r"(?:-align(?P<alignment_bytes>\d{1,2}))?",
    re.ASCII,
)
# What each per-axis field holds on an axis that the problem does not use.
_UNUSED_AXIS = {"input": 1, "filter": 1, "pad": 0, "stride": 1, "dilation": 1, "output": 1}


def output_size(size: int, taps: int, pad: int, stride: int, dilation: int) -> int:
    """The size of y along one axis that is padded alike at both ends."""
    return (size + 2 * pad - dilation * (taps - 1) - 1) // stride + 1


def _joined(sizes: Sequence[int]) -> str:
    return "x".join(map(str, sizes))


@lru_cache(maxsize=256)
def _window_text(rank: int, *fields: tuple[int, ...]) -> str:
    return "-".join(letter + _joined(sizes[-rank:]) for letter, sizes in zip("fpsd", fields, strict=True))


@dataclass(frozen=True, kw_only=True, eq=False)
class Conv(Problem):
    """A convolution, in one of its three directions.

    x is (n, c, *input), w is (k, c / groups, *filter) and y is (n, k, *output) in every direction.
    Per-axis fields are given with one to three entries, and stored as (depth, height, width).
    `pad` is the padding before each axis. The padding after it follows from `output`, which is
    only given where the two ends differ. Equal convolutions make equal problems.
    The result is activation(conv * scale + bias + residual). Only the 8-bit types have an `out_dtype`:
    fp32 by default, but int8 with no scale then keeps its exact int32 sums.
    With `late_residual`, it is activation(conv * scale + bias) + residual. With `late_scale`, a residual
    and no activation, the result of a floating-point layer is multiplied by the call's scalar `gain`.
    To change the geometry with `dataclasses.replace`, pass `output=()` too.
    """

    operation = "conv"
    key_prefixes = DIRECTIONS
    buffers = BUFFERS
    scalars = SCALARS
    position = staticmethod(conv_position.position)

    direction: str = "fwd"
    dtype: str = "fp32"
    channels_last: bool = False
    n: int
    c: int
    k: int
    groups: int = 1
    input: tuple[int, ...]
    filter: tuple[int, ...]
    pad: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    output: tuple[int, ...] = ()
    bias: bool = False
    residual: bool = False
    scale: bool = False
    activation: str | None = None
    late_residual: bool = False
    late_scale: bool = False
    out_dtype: str | None = None
    tf32: bool = False
    deterministic: bool = False
    alignment_bytes: int = FULL_ALIGNMENT_BYTES

    def __post_init__(self) -> None:
        self._check_fields(direction=DIRECTIONS, dtype=DTYPES, activation=(None, *ACTIVATIONS))
        if self.is_quantised and self.direction != "fwd":
            raise ValueError(f"{self.dtype} is forward only, and this is {self.direction}")
        self._settle_epilogue()
        self._settle_channels()
        self._settle_axes()
        if self.dtype == "int8" and (terms := self.longest_sum) > MAX_INT8_TERMS:
            raise ValueError(
                f"an int8 sum of {terms:,} products can overflow int32: the limit is {MAX_INT8_TERMS:,}"
            )
        layout_matters = False
        for name in ("x", "w", "y"):
            shape = self.shape(name)
            if (elements := math.prod(shape)) > MAX_ELEMENTS:
                raise ValueError(f"{name} would hold more than 2^40 elements: {_joined(shape)}")
            layout_matters |= shape[1] > 1 and elements > shape[0] * shape[1]
        self._set(
            channels_last=bool(self.channels_last) and layout_matters,
            **{name: bool(getattr(self, name)) for name in OPTIONAL_OPERANDS},
            late_residual=bool(self.late_residual and self.residual and self.activation),
            late_scale=bool(self.late_scale and self.residual and not (self.activation or self.is_quantised)),
            tf32=bool(self.tf32) and self.dtype == "fp32",
            deterministic=bool(self.deterministic) and not TYPES[self.dtype].is_integer,
        )

    def _settle_epilogue(self) -> None:
        if self.direction == "bwd-weights":
            for name in (*OPTIONAL_OPERANDS, "activation"):
                if getattr(self, name):
                    raise ValueError(f"{name} has no meaning in bwd-weights")
        allowed: tuple[str, ...] = (self.dtype,)
        if self.is_quantised:
            is_exact = TYPES[self.dtype].is_integer and not self.scale
            allowed = (*["int32"] * is_exact, "fp32", "fp16", "bf16", self.dtype)
        if self.out_dtype not in (None, *allowed):
            kind = f"{self.dtype} with a scale" if self.scale else self.dtype
            raise ValueError(f"out_dtype must be {' or '.join(allowed)} for {kind}, not {self.out_dtype!r}")
        result_dtype = self.out_dtype or allowed[0]
        self._set(out_dtype=result_dtype if self.is_quantised and result_dtype != "int32" else None)
        if result_dtype == "int32" and self.activation not in (None, "relu", "relu6"):
            raise ValueError(
                f"activation {self.activation!r} has no integer meaning, and this is int8"
                " with neither a scale nor an out_dtype"
            )

    def _settle_channels(self) -> None:
        self._set(**{name: whole_number(name, getattr(self, name), 1) for name in ("n", "c", "k", "groups")})
        if self.c % self.groups or self.k % self.groups:
            raise ValueError(
                f"groups ({self.groups}) must divide the input channels ({self.c})"
                f" and the output channels ({self.k})"
            )

    def _settle_axes(self) -> None:
        rank = len(self.input)
        if not 1 <= rank <= 3:
            raise ValueError(f"input must have one to three spatial axes, not {rank}")
        explicit_output = len(self.output) > 0
        for name, unused in _UNUSED_AXIS.items():
            given = getattr(self, name)
            if len(given) != rank and (len(given) or name == "filter"):
                raise ValueError(f"{name} must have {rank} entries, one per spatial axis, not {len(given)}")
            entries = [whole_number(name, entry, unused) for entry in given]
            self.__dict__[name] = (unused,) * (3 - len(entries)) + tuple(entries)
        spans = [d * (f - 1) + 1 for f, d in zip(self.filter, self.dilation, strict=True)]
        padded = [size + 2 * pad for size, pad in zip(self.input, self.pad, strict=True)]
        if not explicit_output:
            if any(map(operator.gt, spans, padded)):
                raise ValueError(
                    f"the filter (spanning {_joined(spans[-rank:])}) is larger than"
                    f" the padded input ({_joined(padded[-rank:])})"
                )
            self._set(output=self._symmetric_output)
        reached = [(o - 1) * s + span for o, s, span in zip(self.output, self.stride, spans, strict=True)]
        if (longest := max(*padded, *reached)) > MAX_SIZE:
            raise ValueError(f"the padded input must be at most {MAX_SIZE} long, not {longest}")
        axes = zip(self.stride, self.output, spans, padded, strict=True)
        self._set(
            dilation=tuple(1 if f == 1 else d for f, d in zip(self.filter, self.dilation, strict=True)),
            stride=tuple(1 if o == 1 and span == size else s for s, o, span, size in axes),
        )

    @property
    def _symmetric_output(self) -> tuple[int, ...]:
        return tuple(map(output_size, self.input, self.filter, self.pad, self.stride, self.dilation))

    @property
    def is_padded_unevenly(self) -> bool:
        return self.output != self._symmetric_output

    @classmethod
    def from_key(cls, key: str) -> Self:
        match = _KEY.fullmatch(key)
        if not match:
            raise ValueError(
                f"{key[:200]!r} is not a problem key, such as"
                " fwd-fp16-NHWC-n8-c16-k32-g1-i14x14-f3x3-p1x1-s1x1-d1x1"
            )
        fields: dict[str, Any] = {name: value for name, value in match.groupdict().items() if value}
        layout = fields.pop("layout")
        for name in fields.keys() & {"n", "c", "k", "groups", "alignment_bytes"}:
            fields[name] = int(fields[name])
        for name in fields.keys() & _UNUSED_AXIS.keys():
            fields[name] = tuple(map(int, fields[name].split("x")))
        if len(fields["input"]) != len(layout) - 2:
            raise ValueError(f"layout {layout} does not fit the {len(fields['input'])} axes of {key!r}")
        return cls(channels_last=layout.endswith("C"), **fields)

    @cached_property
    def key(self) -> str:
        rank = self.rank
        parts = [
            f"{self.direction}-{self.dtype}-{self.layout}-n{self.n}-c{self.c}-k{self.k}-g{self.groups}",
            "i" + _joined(self.input[-rank:]),
            _window_text(rank, self.filter, self.pad, self.stride, self.dilation),
            self.is_padded_unevenly and "o" + _joined(self.output[-rank:]),
            *[name for name in OPTIONAL_OPERANDS if getattr(self, name)],
            self.activation,
            self.late_residual and "lateresidual",
            self.late_scale and "latescale",
            self.out_dtype and f"out{self.out_dtype}",
            self.tf32 and "tf32",
            self.deterministic and "deterministic",
            self.alignment_bytes < FULL_ALIGNMENT_BYTES and f"align{self.alignment_bytes}",
        ]
        return "-".join([part for part in parts if part])

    @cached_property
    def rank(self) -> int:
        """3 if the depth axis is in use, else 2."""
        return 3 if any([getattr(self, name)[0] != unused for name, unused in _UNUSED_AXIS.items()]) else 2

    @property
    def layout(self) -> str:
        spatial = "DHW"[-self.rank :]
        return f"N{spatial}C" if self.channels_last else f"NC{spatial}"

    @cached_property
    def results(self) -> tuple[str, ...]:
        return (RESULTS[self.direction],)

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        present = (name for name in OPERANDS if name not in OPTIONAL_OPERANDS or getattr(self, name))
        return tuple(name for name in present if name != self.result)

    @property
    def has_epilogue(self) -> bool:
        return len(self.inputs) > 2 or self.activation is not None or self.out_dtype is not None

    @property
    def is_quantised(self) -> bool:
        return TYPES[self.dtype].is_quantised

    @property
    def result_dtype(self) -> str:
        """The type of the result and the residual."""
        return self.out_dtype or (TYPES[self.dtype].sum_dtype if self.is_quantised else self.dtype)

    @property
    def taps(self) -> int:
        return math.prod(self.filter)

    @property
    def longest_sum(self) -> int:
        """The most products that meet in one result."""
        if self.direction == "bwd-weights":
            return self.n * math.prod(map(min, self.output, self.input))
        if self.direction == "fwd":
            return self.c // self.groups * math.prod(map(min, self.filter, self.input))
        axes = zip(self.filter, self.stride, self.dilation, self.output, strict=True)
        return self.k // self.groups * math.prod(min(o, -(-f * math.gcd(s, d) // s)) for f, s, d, o in axes)

    @property
    def flops(self) -> int:
        return 2 * self.elements("y") * self.taps * self.c // self.groups

    def shape(self, operand: str) -> tuple[int, ...]:
        """The logical shape: five axes, or one for a value to each channel."""
        match operand:
            case "x":
                return (self.n, self.c, *self.input)
            case "w":
                return (self.k, self.c // self.groups, *self.filter)
            case "y":
                return (self.n, self.k, *self.output)
            case "residual":
                return self.shape(self.result)
            case "bias" | "scale":
                return (self.shape(self.result)[1],)
        raise ValueError(f"there is no operand called {operand!r}")

    def strides(self, operand: str) -> tuple[int, ...]:
        if operand in ("bias", "scale"):
            return (1,)
        _, channels, depth, height, width = self.shape(operand)
        pixels = depth * height * width
        if self.channels_last:
            return (pixels * channels, 1, height * width * channels, width * channels, channels)
        return (pixels * channels, pixels, height * width, width, 1)

    def operand_dtype(self, operand: str) -> str:
        if operand == "scale" or (operand == "bias" and self.out_dtype):
            return "fp32"
        return self.dtype if operand in ("x", "w") else self.result_dtype

    @cached_property
    def features(self) -> set[str]:
        is_used = {
            "scale": self.scale,
            "out_dtype": self.out_dtype,
            "late_residual": self.late_residual,
            "late_scale": self.late_scale,
            "transposed_epilogue": self.direction == "bwd-data" and (self.residual or self.activation),
        }
        named = self.dtype, self.activation
        return {name for name in OPTIONAL_FEATURES if is_used.get(name, name in named)}

    def floor_us(self, device: Device) -> float:
        cost = _PRODUCT_COSTS.get("tf32" if self.tf32 else self.dtype, 1)
        return max(cost * self.flops / device.tensor_flops_per_us, super().floor_us(device))

    def plainer_problems(self) -> list["Conv"]:
        """Those with less of an epilogue. Work done once for each result seldom changes the winner."""
        if self.is_quantised or not self.features:
            return []
        usual = replace(self, late_residual=False, late_scale=False)
        nearest = replace(usual, scale=False)
        if self.direction == "bwd-data":
            nearest = replace(nearest, residual=False, activation=None)
        elif self.activation in COMPILED_ACTIVATIONS:
            nearest = replace(nearest, activation=None)
        with_bias = replace(nearest, bias=True, residual=False, activation=None)
        layers = [nearest, with_bias, replace(with_bias, bias=False)]
        if usual != self:
            layers = [usual, replace(usual, residual=False), *layers]
        # An unfused model pads x in a step of its own.
        if self.direction == "fwd" and self.is_padded_unevenly:
            axes = zip(self.output, self.stride, self.filter, self.dilation, strict=True)
            padded = tuple((size - 1) * stride + (taps - 1) * step + 1 for size, stride, taps, step in axes)
            with contextlib.suppress(ValueError):  # too large to exist
                layers += [replace(layer, input=padded, pad=(0, 0, 0)) for layer in layers]
        return list(dict.fromkeys(layers))

    def neighbour_prefixes(self) -> Mapping[tuple[str, ...], float]:
        return conv_position.neighbour_prefixes(self.direction, self.dtype)

    @property
    def without_sizes(self) -> Hashable:
        return _all_but_sizes(self)

    @cached_property
    def size(self) -> int:
        return self.n * math.prod(self.input)


_all_but_sizes = operator.attrgetter(*sorted(Conv.__dataclass_fields__.keys() - {"n", "input", "output"}))
