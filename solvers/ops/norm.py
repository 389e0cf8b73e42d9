"""One batch, instance, group or pixel norm as a frozen value, and its canonical key."""

import math
import operator
import re
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from solvers.caching import cached_property
from solvers.device import Device
from solvers.dtypes import ELEMENT_BYTES
from solvers.ops.conv import ACTIVATIONS
from solvers.problem import FULL_ALIGNMENT_BYTES, LAUNCH_US, MAX_ELEMENTS, Problem, whole_number

DIRECTIONS = ("fwd", "bwd")
_KINDS_WITH_STATISTICS = ("batch", "group")
KINDS = (*_KINDS_WITH_STATISTICS, "pixel", "bias")
DTYPES = ("fp32", "fp16", "bf16")

# The operands by shape and type. Those of the first two rows are shaped as x.
_LIKE_X = ("x", "dx")
_LIKE_Y = ("y", "dy", "residual", "dresidual")
_PARAMETERS = ("weight", "bias", "running_mean", "running_variance", "dweight", "dbias", "affine")
_STATISTICS = ("mean", "inverse_deviation")
_RUNNING = ("running_mean", "running_variance")
_FLAGS = ("weight", "bias", "running", "residual", "shift")

_DTYPE = "|".join(DTYPES)
_KEY = re.compile(
    rf"norm-(?P<direction>{'|'.join(DIRECTIONS)})-(?P<dtype>{_DTYPE})-(?:NCHW|(?P<channels_last>NHWC))"
    rf"-(?P<kind>{'|'.join(KINDS)})-n(?P<n>\d{{1,12}})-c(?P<c>\d{{1,12}})(?:-g(?P<groups>\d{{1,12}}))?"
    rf"-i(?P<pixels>\d{{1,12}})(?P<eval>-eval)?{''.join(f'(?P<{name}>-{name})?' for name in _FLAGS)}"
    rf"(?:-(?P<activation>{'|'.join(ACTIVATIONS)}))?(?P<parameter_gradients>-gradients)?"
    rf"(?:-param(?P<parameter_dtype>{_DTYPE}))?(?:-stat(?P<statistics_dtype>{_DTYPE}))?"
    rf"(?:-out(?P<out_dtype>{_DTYPE}))?(?:-align(?P<alignment_bytes>\d{{1,2}}))?",
    re.ASCII,
)


def _fields_of(key: str) -> re.Match[str]:
    match = _KEY.fullmatch(key)
    if not match or (match["kind"] == "group") != bool(match["groups"]):
        raise ValueError(
            f"{key[:200]!r} is not a norm's key, such as norm-fwd-fp16-NHWC-batch-n8-c16-i196-weight-bias"
            " or norm-bwd-fp32-NCHW-group-n8-c16-g4-i196"
        )
    return match


def _count(kind: str, n: int, c: int, pixels: int, group_channels: int) -> int:
    return c if kind == "pixel" else pixels * (group_channels if kind == "group" else n)


@dataclass(frozen=True, kw_only=True, eq=False)
class Norm(Problem):
    """y = activation((x - mean) * inverse_deviation * weight + bias + residual), or its gradients.

    x is (n, c, pixels). A batch norm has statistics for each channel, over images and pixels. A group norm
    has them for each image and group of channels, and is an instance norm if `groups` is `c`.
    Unless it is `training`, a batch norm takes them from the running mean and variance.

    The backward pass needs the activation's input. With a residual, a ReLU reads its mask from y. All other
    forms compute it again in fp32, as fma(x - mean, weight * inverse_deviation, bias) + residual, so that
    both passes put a value on the same side of a kink. A program may change its parameters in between. So in
    training, that weight and bias are the two rows of `affine`, a copy that the forward pass writes.
    Equal norms make equal problems.

    A pixel norm is forward only, and has neither statistics nor a residual. With the length of a pixel's
    vector of channels, y = activation(x / max(length, epsilon) * gain * weight + bias).

    The kind "bias" is what is left of a norm that only adds its bias. It is backward only, and sums dy into
    dbias, as a convolution's backward pass has to.
    """

    operation = "norm"
    key_prefixes = ("norm-",)
    buffers = (*_LIKE_X, *_LIKE_Y, *_PARAMETERS, *_STATISTICS, "shift", "workspace")
    scalars: ClassVar[Mapping[str, float]] = {
        "epsilon": 1e-5,
        "momentum": 0.1,
        "negative_slope": 0.01,
        "gain": 1.0,
    }
    deterministic = True

    direction: str = "fwd"
    kind: str = "batch"
    dtype: str = "fp32"
    channels_last: bool = False
    n: int
    c: int
    pixels: int = 1  # of all spatial axes together
    groups: int = 1  # becomes `c` unless it is a group norm
    training: bool = True
    weight: bool = False
    bias: bool = False
    running: bool = False  # whether there are running statistics. A forward pass in training moves them
    residual: bool = False
    shift: bool = False  # a group norm's forward pass first adds a value for each image and channel to x
    activation: str | None = None
    parameter_gradients: bool = False  # whether a backward pass writes dweight and dbias
    parameter_dtype: str = "fp32"  # of weight, bias, their gradients and the running statistics
    statistics_dtype: str = "fp32"  # of mean and inverse_deviation
    out_dtype: str | None = None  # of y, the residual and their gradients, if it is not x's
    alignment_bytes: int = FULL_ALIGNMENT_BYTES  # of the operands that are shaped as x

    def __post_init__(self) -> None:
        self._check_choices()
        self._settle_sizes()
        self._settle_operands()

    def _check_choices(self) -> None:
        beside_x = tuple(dict.fromkeys(("fp32", self.dtype)))
        self._check_fields(
            direction=DIRECTIONS,
            kind=KINDS,
            dtype=DTYPES,
            activation=(None, *ACTIVATIONS),
            parameter_dtype=beside_x,
            statistics_dtype=beside_x,
            out_dtype=(None, *(DTYPES if self.dtype == "fp32" else beside_x)),
        )
        if self.kind != "batch" and (self.running or not self.training):
            raise ValueError(f"a {self.kind} norm has no running statistics, and so no eval mode")
        is_one_image = self.kind == "batch" and self.training and self.n == 1  # as an instance norm becomes
        if self.shift and not (self.direction == "fwd" and (self.kind == "group" or is_one_image)):
            raise ValueError("only a group norm's forward pass has a shift")
        if self.kind == "pixel" and (self.direction != "fwd" or self.residual):
            raise ValueError("a pixel norm is forward only, and has no residual")
        if self.kind == "bias" and (
            self.direction != "bwd" or self.weight or self.activation or self.out_dtype
        ):
            raise ValueError("a bias's gradient is backward only, and has no weight, activation or out_dtype")

    def _settle_sizes(self) -> None:
        self._set(**{name: whole_number(name, getattr(self, name), 1) for name in ("n", "c", "pixels")})
        self._set(groups=whole_number("groups", self.groups, 1) if self.kind == "group" else self.c)
        if self.c % self.groups:
            raise ValueError(f"groups ({self.groups}) must divide the channels ({self.c})")
        if self.elements("x") > MAX_ELEMENTS:
            raise ValueError(f"x would hold more than 2^40 elements: {self.n}x{self.c}x{self.pixels}")
        if self.kind == "group" and self.n == 1 and self.groups == self.c:
            self._set(kind="batch")
        self._set(channels_last=bool(self.channels_last) and self.c > 1 and self.pixels > 1)

    def _settle_operands(self) -> None:
        """Drop what this direction never touches."""
        is_forward = self.direction == "fwd"
        residual = bool(self.residual and (is_forward or self.activation))  # or else dresidual is dy
        self._set(
            training=bool(self.training),
            weight=bool(self.weight),
            bias=bool(self.bias if is_forward else self.has_affine or (self.bias and self._recomputes)),
            running=bool(self.running and is_forward) or not self.training,
            residual=residual,
            shift=bool(self.shift),
            parameter_gradients=self.kind == "bias" or (bool(self.parameter_gradients) and not is_forward),
            out_dtype=None if self.out_dtype == self.dtype else self.out_dtype,
        )
        if not (self.weight or self.bias or self.running or self.parameter_gradients):
            self._set(parameter_dtype="fp32")
        if not self.has_statistics or not (is_forward or self.training):
            self._set(statistics_dtype="fp32")
        if self.updated and self.count == 1:
            raise ValueError("a running variance needs more than one value in each channel")

    @classmethod
    def from_key(cls, key: str) -> Self:
        fields: dict[str, Any] = {name: value for name, value in _fields_of(key).groupdict().items() if value}
        fields |= {name: int(value) for name, value in fields.items() if value.isdigit()}
        training = not fields.pop("eval", False)
        return cls(training=training, **fields)

    @cached_property
    def key(self) -> str:
        parts = [
            f"norm-{self.direction}-{self.dtype}-{self.layout}-{self.kind}-n{self.n}-c{self.c}",
            self.kind == "group" and f"g{self.groups}",
            f"i{self.pixels}",
            not self.training and "eval",
            *[name for name in _FLAGS if getattr(self, name)],
            self.activation,
            self.parameter_gradients and "gradients",
            self.parameter_dtype != "fp32" and f"param{self.parameter_dtype}",
            self.statistics_dtype != "fp32" and f"stat{self.statistics_dtype}",
            self.out_dtype and f"out{self.out_dtype}",
            self.alignment_bytes < FULL_ALIGNMENT_BYTES and f"align{self.alignment_bytes}",
        ]
        return "-".join([part for part in parts if part])

    @property
    def layout(self) -> str:
        return "NHWC" if self.channels_last else "NCHW"

    @property
    def has_statistics(self) -> bool:
        return self.kind in _KINDS_WITH_STATISTICS

    @property
    def _recomputes(self) -> bool:
        return bool(self.activation) and not (self.residual and self.activation == "relu")

    @property
    def has_affine(self) -> bool:
        return self.has_statistics and self.training and self._recomputes and (self.weight or self.bias)

    @property
    def count(self) -> int:
        """How many values meet in one sum."""
        return _count(self.kind, self.n, self.c, self.pixels, self.c // self.groups)

    @property
    def result_dtype(self) -> str:
        """The type of y, the residual and their gradients."""
        return self.out_dtype or self.dtype

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        if self.kind == "bias":
            return ("dy",)
        is_backward = self.direction == "bwd"
        reads_mask = is_backward and self.residual and self.activation == "relu"
        is_read = {
            "x": True,
            "dy": is_backward,
            "y": reads_mask,
            "residual": self.residual and not reads_mask,
            "shift": self.shift,
            "weight": self.weight,
            "affine" if is_backward and self.has_affine else "bias": self.bias,
            **dict.fromkeys(_STATISTICS, is_backward and self.training),
            **dict.fromkeys(_RUNNING, not self.training),
        }
        return tuple(name for name in is_read if is_read[name])

    @cached_property
    def results(self) -> tuple[str, ...]:
        if self.direction == "fwd":
            return ("y",) if self.kind == "pixel" else ("y", *_STATISTICS, *("affine",) * self.has_affine)
        if self.kind == "bias":
            return ("dbias",)
        return ("dx", *("dweight", "dbias") * self.parameter_gradients, *("dresidual",) * self.residual)

    @property
    def updated(self) -> tuple[str, ...]:
        return _RUNNING if self.running and self.training else ()

    def shape(self, operand: str) -> tuple[int, ...]:
        if operand in _LIKE_X or operand in _LIKE_Y:
            return (self.n, self.c, self.pixels)
        if operand == "shift":
            return (self.n, self.c)
        if operand in _STATISTICS and self.kind == "group":
            return (self.n, self.groups)
        if operand in _STATISTICS or operand in _PARAMETERS:
            return (2, self.c) if operand == "affine" else (self.c,)
        raise ValueError(f"a norm has no operand called {operand!r}")

    def strides(self, operand: str) -> tuple[int, ...]:
        if self.channels_last and len(self.shape(operand)) == 3:
            return (self.pixels * self.c, 1, self.c)
        return super().strides(operand)

    def operand_dtype(self, operand: str) -> str:
        if operand in _PARAMETERS:
            return self.parameter_dtype
        if operand in _STATISTICS:
            return self.statistics_dtype
        return self.result_dtype if operand in _LIKE_Y else self.dtype

    def operand_alignment_bytes(self, operand: str) -> int:
        if operand in (*_PARAMETERS, *_STATISTICS, "shift"):  # often slices of one flat buffer
            return self.size_bytes(operand) // self.elements(operand)
        return super().operand_alignment_bytes(operand)

    @property
    def features(self) -> set[str]:
        return {"shift"} if self.shift else set()

    @property
    def flops(self) -> int:
        return self.elements("x") * (6 if self.direction == "fwd" else 10)

    def floor_us(self, device: Device) -> float:
        """Every operand is moved once. The sums come before the first result, so what they read is read
        again, as far as the chip cannot hold it. Its caches and registers hold about 512 KB for each SM."""
        has_long_sums = self.training and self.has_statistics
        summed_bytes = has_long_sums * sum(
            self.size_bytes(name) for name in ("x", "dy") if name in self.inputs
        )
        reread_bytes = max(0, summed_bytes - device.sm_count * 2**19)
        return max((self.total_bytes + reread_bytes) / device.bytes_per_us, LAUNCH_US)

    def plainer_problems(self) -> list["Norm"]:
        """Arithmetic on values that are loaded anyway seldom changes the winner."""
        if self.shift:
            without = replace(self, shift=False)
            return [without, *without.plainer_problems()]
        plain = replace(self, activation=None) if self.activation and not self.residual else self
        return [plain] if plain != self else []

    @classmethod
    def position(cls, key: str) -> tuple[float, ...]:
        """It reads the key's text, as building a `Norm` for every stored key would stall the first call."""
        part = _fields_of(key)
        n, c, pixels = int(part["n"]), int(part["c"]), int(part["pixels"])
        kind, element_bytes = part["kind"], ELEMENT_BYTES[part["dtype"]]
        group_channels = c // int(part["groups"] or c)
        count = _count(kind, n, c, pixels, group_channels)
        contiguous_bytes = (c if part["channels_last"] else pixels) * element_bytes
        return (
            math.log2(count * element_bytes),
            math.log2(n * c * pixels / count),
            0.5 * math.log2(group_channels),
            0.3 * math.log2(pixels),
            1.0 * math.log2(math.gcd(contiguous_bytes, int(part["alignment_bytes"] or FULL_ALIGNMENT_BYTES))),
            5.0 * bool(part["channels_last"]),
            5.0 * (not part["eval"]),
            2.0 * (kind == "group"),
            9.0 * (kind not in _KINDS_WITH_STATISTICS),
            1.0 * bool(part["residual"]),
            1.0 * bool(part["out_dtype"]),
            0.2 * bool(part["activation"]),
        )

    def neighbour_prefixes(self) -> Mapping[tuple[str, ...], float]:
        dtypes = ("fp32",) if self.dtype == "fp32" else ("fp16", "bf16")
        return {tuple(f"norm-{self.direction}-{dtype}-" for dtype in dtypes): 0.0}

    @property
    def without_sizes(self) -> Hashable:
        return _all_but_sizes(self)

    @property
    def size(self) -> int:
        return self.n * self.pixels


_all_but_sizes = operator.attrgetter(*sorted(Norm.__dataclass_fields__.keys() - {"n", "pixels", "scalars"}))
