"""MIOpenDriver's flags."""

import re
from functools import lru_cache
from typing import Any

from solvers.buffers import DIRECTIONS
from solvers.commands import layers
from solvers.commands.layers import LAYOUT_FLAGS, Description, flag_integer, is_flag

BASES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8", "convfp8": "fp8"}
# The driver's flags that define the problem, as (short, long, default).
_DRIVER_FLAGS = (
    ("-n", "--batchsize", 100), ("-c", "--in_channels", 3), ("-k", "--out_channels", 32),
    ("-!", "--in_d", 32), ("-H", "--in_h", 32), ("-W", "--in_w", 32),
    ("-@", "--fil_d", 3), ("-y", "--fil_h", 3), ("-x", "--fil_w", 3),
    ("-$", "--pad_d", 0), ("-p", "--pad_h", 0), ("-q", "--pad_w", 0),
    ("-#", "--conv_stride_d", 1), ("-u", "--conv_stride_h", 1), ("-v", "--conv_stride_w", 1),
    ("-^", "--dilation_d", 1), ("-l", "--dilation_h", 1), ("-j", "--dilation_w", 1),
    ("-%", "--trans_output_pad_d", 0), ("-Y", "--trans_output_pad_h", 0), ("-X", "--trans_output_pad_w", 0),
    ("-_", "--spatial_dim", 2), ("-g", "--group_count", 1), ("-F", "--forw", 0), ("-M", "--math_type", -1),
    ("-m", "--mode", "conv"), ("-z", "--pad_mode", "default"),
    ("-I", "--in_layout", ""), ("-f", "--fil_layout", ""), ("-O", "--out_layout", ""),
    ("-Z", "--tensor_vect", 0), ("-L", "--vector_length", 1),
    ("-U", "--in_cast_type", "-1"), ("-R", "--wei_cast_type", "-1"), ("-T", "--out_cast_type", "-1"),
)  # fmt: skip
_DEFAULTS: dict[str, Any] = {long: default for _, long, default in _DRIVER_FLAGS}
LONG_NAMES = {name: long for short, long, _ in _DRIVER_FLAGS for name in (short, long)}
_SHAPE_FLAGS = frozenset(long for _, long, _ in _DRIVER_FLAGS[:9])
_PLANE_FLAGS = _SHAPE_FLAGS - {"--in_d", "--fil_d"}
RUN_CONTROLS = frozenset((
    "-b", "--bias", "-s", "--search", "-S", "--solution", "-t", "--time", "-w", "--wall", "-i", "--iter",
    "-V", "--verify", "-C", "--verification_cache", "-P", "--printconv", "-o", "--dump_output",
    "-d", "--in_data", "-e", "--weights", "-a", "--in_bias", "-D", "--dout_data", "-G", "--gpualloc",
    "-r", "--pad_val", "-N", "--init_output_nan", "-&", "--tuning_policy", "-~", "--gpubuffer_check",
    "-Q", "-J", "--use_hip_graph",
))  # fmt: skip
_AXIS_FLAGS = {
    "input": "--in_", "filter": "--fil_", "pad": "--pad_", "stride": "--conv_stride_",
    "dilation": "--dilation_", "output_pad": "--trans_output_pad_",
}  # fmt: skip
_UNSUPPORTED = ("--tensor_vect", "--vector_length", "--in_cast_type", "--wei_cast_type", "--out_cast_type")
_DIRECTIONS_BY_MASK = [[name for bit, name in enumerate(DIRECTIONS) if mask >> bit & 1] for mask in range(8)]
_FLAG_START = re.compile(r" (?=-(?![0-9]))")


@lru_cache(maxsize=16384)
def _flag_entry(text: str) -> tuple[str, Any]:
    """One flag's long name and value. A log's lines are built from few such pieces."""
    flag, *values = text.split()
    name = LONG_NAMES.get(flag)
    if not name and flag not in RUN_CONTROLS:
        raise ValueError(f"unknown flag {flag!r:.40}" if is_flag(flag) else f"stray word {flag!r:.40}")
    if len(values) > 1:
        raise ValueError(f"stray word {values[1]!r:.40}")
    if not name:
        return flag, None
    if not values:
        raise ValueError(f"{flag} has no value")
    value = flag_integer(flag, values[0]) if isinstance(_DEFAULTS[name], int) else values[0]
    if name in _UNSUPPORTED and value != _DEFAULTS[name]:
        raise ValueError(f"{name} {value!s:.40} is not supported")
    return name, value


def read_driver(dtype: str, words: list[str]) -> Description:
    given = dict(map(_flag_entry, _FLAG_START.split(" ".join(words)))) if words else {}
    if _SHAPE_FLAGS.isdisjoint(given):
        raise ValueError("the command has no shape flag (-n, -c, -H, -W, -k, -y, -x)")
    flags = _DEFAULTS | given
    rank, mask = flags["--spatial_dim"], flags["--forw"]
    if rank not in (2, 3):
        raise ValueError(f"--spatial_dim must be 2 or 3, not {rank}")
    if not 0 <= mask <= 7:
        raise ValueError(f"-F must be a sum of 1, 2 and 4, or 0 for all three, not {mask}")
    if rank == 2 and "D" in flags["--in_layout"].upper():
        raise ValueError(f"layout {flags['--in_layout']!s:.40} needs --spatial_dim 3")
    channels_last, layout_notes = layers.settle_layout(*map(flags.get, LAYOUT_FLAGS))
    notes = list(layout_notes)
    if not given.keys() >= _PLANE_FLAGS:
        notes.append("the driver's defaults (-n 100 -c 3 -H 32 -W 32 -k 32 -y 3 -x 3) fill in missing flags")
    if "--spatial_dim" not in given and given.get("--in_d", 1) > 1:
        notes.append("depth flags do nothing without --spatial_dim 3")
    axes = {name: tuple([flags[stem + axis] for axis in "dhw"[-rank:]]) for name, stem in _AXIS_FLAGS.items()}
    transposed = layers.is_transposed(flags["--mode"])
    if transposed and flags["--group_count"] > 1:
        notes.append("-k is taken as all groups' channels; MIOpen's log prints one group's for -m trans")
    if not transposed:
        axes |= layers.mode_padding(flags["--pad_mode"], axes) | {
            "output": ()
        }  # the driver drops an odd remainder
    directions = layers.convolution_fields(
        _DIRECTIONS_BY_MASK[mask] or layers.all_directions(dtype),
        transposed=transposed,
        dtype=dtype,
        channels_last=channels_last,
        n=flags["--batchsize"],
        c=flags["--in_channels"],
        k=flags["--out_channels"],
        groups=max(flags["--group_count"], 1),
        tf32=flags["--math_type"] == 0,
        **axes,
    )
    return Description(directions, notes)
