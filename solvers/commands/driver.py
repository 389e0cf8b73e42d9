"""The flags of MIOpenDriver's `conv`."""

from solvers.buffers import DIRECTIONS
from solvers.commands import layers
from solvers.commands.flags import Flags
from solvers.commands.layers import LAYOUT_FLAGS, Description

CONV_BASES = {
    "conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8", "convfp8": "fp8",
    "convfp8_fp8": "fp8",  # rocMLIR's spelling
}  # fmt: skip
_ROWS = (
    ("-n", "--batchsize", 100), ("-c", "--in_channels", 3), ("-H", "--in_h", 32), ("-W", "--in_w", 32),
    ("-k", "--out_channels", 32), ("-y", "--fil_h", 3), ("-x", "--fil_w", 3),
    ("-!", "--in_d", 32), ("-@", "--fil_d", 3),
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
_RUN_CONTROLS = """
    -b --bias -s --search -S --solution -t --time -w --wall -i --iter -V --verify -C --verification_cache
    -P --printconv -o --dump_output -d --in_data -e --weights -a --in_bias -D --dout_data -G --gpualloc
    -r --pad_val -N --init_output_nan -& --tuning_policy -~ --gpubuffer_check -Q -J --use_hip_graph
"""
_NO_CASTS = dict.fromkeys(("in_cast_type", "wei_cast_type", "out_cast_type"), ("-1",))
_NO_VECTORS = {"tensor_vect": [0], "vector_length": [1]}
CONV_FLAGS = Flags(_ROWS, 7, _RUN_CONTROLS, spatial_dim=(2, 3), forw=range(8), **_NO_VECTORS, **_NO_CASTS)
_AXIS_FLAGS = {
    "input": "--in_", "filter": "--fil_", "pad": "--pad_", "stride": "--conv_stride_",
    "dilation": "--dilation_", "output_pad": "--trans_output_pad_",
}  # fmt: skip


def read_driver(base: str, words: list[str]) -> Description:
    flags, notes = CONV_FLAGS.read(words)
    dtype, rank = CONV_BASES[base], flags["--spatial_dim"]
    if rank == 2 and not {"D", "2"}.isdisjoint(flags["--in_layout"].upper()):
        raise ValueError(f"layout {flags['--in_layout']!s:.40} needs --spatial_dim 3")
    channels_last, layout_notes = layers.settle_layout(*(flags[name] for name in LAYOUT_FLAGS))
    has_depth = flags["--in_d"] > 1 and ("--in_d" in words or "-!" in words)
    if has_depth and "--spatial_dim" not in words and "-_" not in words:
        notes.append("depth flags do nothing without --spatial_dim 3")
    axes = {name: tuple([flags[stem + axis] for axis in "dhw"[-rank:]]) for name, stem in _AXIS_FLAGS.items()}
    transposed = layers.is_transposed(flags["--mode"])
    if transposed and flags["--group_count"] > 1:
        notes.append("-k is taken as all groups' channels; MIOpen's log prints one group's for -m trans")
    if not transposed:  # the driver drops an odd remainder, so it takes only the padding
        axes["pad"] = (axes | layers.mode_padding(flags["--pad_mode"], axes))["pad"]
    chosen = [name for bit, name in enumerate(DIRECTIONS) if flags["--forw"] >> bit & 1]
    directions = layers.convolution_fields(
        chosen or layers.all_directions(dtype),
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
    return Description(directions, [*layout_notes, *notes])
