"""The flags of MIOpenDriver's `bnorm`."""

import math

from solvers.commands.flags import Flags
from solvers.commands.layers import Description, settle_layout

# The types of x and of the parameters. A trailing fp32 names the statistics' type, which is always that.
NORM_BASES = {
    "bnorm": ("fp32", "fp32"), "bnormfp16": ("fp16", "fp32"), "bnormbfp16": ("bf16", "fp32"),
    "bnormfp16fp32": ("fp16", "fp16"), "bnormbfp16fp32": ("bf16", "bf16"),
}  # fmt: skip
_ACTIVATIONS = {0: None, 3: "relu", 8: "leaky_relu"}
_ROWS = (
    ("-n", "--batchsize", 32), ("-c", "--in_channels", 3), ("-H", "--in_h", 32), ("-W", "--in_w", 32),
    ("-D", "--in_d", 0), ("-m", "--mode", 0), ("-F", "--forw", 0), ("-b", "--back", 0), ("-r", "--run", 0),
    ("-L", "--layout", ""), ("-f", "--activ_mode", 0),
)  # fmt: skip
_RUN_CONTROLS = """
    -s --save -A --alpha -B --beta -i --iter -V --verify -t --time -P --printconv -w --wall -x --activ_alpha
    -y --activ_beta -z -I --inverse_variance -Q --ping_pong_buffers -& --tuning_policy -~ --gpubuffer_check
    -J --use_hip_graph
"""
NORM_FLAGS = Flags(
    _ROWS, 4, _RUN_CONTROLS, mode=(0, 1), forw=(0, 1, 2), back=(0, 1), run=(0, 1), activ_mode=_ACTIVATIONS
)


def read_batch_norm(base: str, words: list[str]) -> Description:
    """One direction, as the driver runs it."""
    flags, notes = NORM_FLAGS.read(words)
    flags["--in_d"] = flags["--in_d"] or 1
    for short, name, _ in _ROWS[:5]:
        if flags[name] < 1:
            raise ValueError(f"{short} must be at least 1, not {flags[name]}")
    if flags["--back"] and flags["--forw"]:
        notes.append("-b 1 does nothing without --forw 0")
    c, pixels = flags["--in_channels"], math.prod(flags[name] for name in ("--in_d", "--in_h", "--in_w"))
    if flags["--mode"] == 0:  # statistics for each activation: every pixel is a channel of its own
        c, pixels = c * pixels, 1
    fields = {
        "direction": "bwd" if flags["--back"] and not flags["--forw"] else "fwd",
        "dtype": NORM_BASES[base][0],
        "parameter_dtype": NORM_BASES[base][1],
        "channels_last": settle_layout(flags["--layout"])[0],
        "n": flags["--batchsize"],
        "c": c,
        "pixels": pixels,
        "training": flags["--forw"] != 2,
        "running": flags["--run"],
        "activation": _ACTIVATIONS[flags["--activ_mode"]],
        **dict.fromkeys(("weight", "bias", "parameter_gradients"), True),
    }
    return Description([fields], notes, "norm")
