"""The flags of MIOpen's test_conv2d and test_conv3d."""

from collections.abc import Sequence

from solvers.buffers import DIRECTIONS
from solvers.commands import layers
from solvers.commands.flags import flag_integer, is_flag
from solvers.commands.layers import LAYOUT_FLAGS, Description

_TEST_TYPES = {"--float": "fp32", "--half": "fp16", "--bfloat16": "bf16", "--int8": "int8"}
_DISABLE_FLAGS = ("--disable-forward", "--disable-backward-data", "--disable-backward-weights")
TEST_SWITCHES = frozenset((
    *_TEST_TYPES, *_DISABLE_FLAGS, "--double", "--search", "--generate-float", "--all", "--verbose", "-v",
    "--time", "--disable-validation", "--disable-verification-cache",
))  # fmt: skip
TEST_OPTIONS = frozenset((
    *LAYOUT_FLAGS, "--input", "--weights", "--pads_strides_dilations", "--trans_output_pads", "--cmode",
    "--pmode", "--group-count", "--batch_size", "--input_channels", "--output_channels",
    "--spatial_dim_elements", "--filter_dims", "--deterministic", "--tensor_vect", "--vector_length",
    "--output_type", "--enable-fdb", "--preallocate", "--tolerance", "-t", "--batch-factor", "-n", "--limit",
    "--repeat",
))  # fmt: skip


def _test_flags(words: list[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    flag = ""
    for word in words:
        if word in TEST_SWITCHES or word in TEST_OPTIONS:
            flag, flags[word] = word, []
        elif is_flag(word):
            raise ValueError(f"unknown flag {word!r:.40}")
        elif flag in TEST_OPTIONS:
            flags[flag].append(word.removesuffix(","))
        else:
            raise ValueError(f"stray word {word!r:.40}")
    return flags


def read_test(words: list[str]) -> Description:
    flags = _test_flags(words)

    def numbers(flag: str, counts: Sequence[int], default: tuple[int, ...] = ()) -> tuple[int, ...]:
        if flag not in flags and default:
            return default
        if flag not in flags:
            raise ValueError(f"the command has no {flag}: give its shape with --input and --weights")
        if len(flags[flag]) not in counts:
            raise ValueError(f"{flag} needs {' or '.join(map(str, counts))} numbers, not {len(flags[flag])}")
        return tuple(flag_integer(flag, word) for word in flags[flag])

    def text(flag: str) -> str:
        return " ".join(flags.get(flag, ()))

    dtypes = [dtype for flag, dtype in _TEST_TYPES.items() if flag in flags] or ["fp32"]
    if "--double" in flags or len(dtypes) > 1:
        raise ValueError(f"the type must be one of {', '.join(_TEST_TYPES)}")
    if numbers("--tensor_vect", [1], (0,)) != (0,) or "CHWN" in text("--fil_layout").upper():
        raise ValueError("vectorised and CHWN tensors are not supported")
    transposed = layers.is_transposed(text("--cmode") or "conv")
    groups = max(*numbers("--group-count", [1], (1,)), 1)
    if flags.get("--input") or "--spatial_dim_elements" not in flags:
        n, c, *sizes = numbers("--input", [4, 5])
    else:
        n, c = numbers("--batch_size", [1]) + numbers("--input_channels", [1])
        sizes = list(numbers("--spatial_dim_elements", [2, 3]))
    rank = len(sizes)
    if flags.get("--weights") or "--filter_dims" not in flags:
        outer, inner, *taps = numbers("--weights", [rank + 2])
        k, weights_c = (inner * groups, outer) if transposed else (outer, inner * groups)
        if weights_c != c:
            raise ValueError(
                f"--weights takes {weights_c} channels in {groups} group(s), but --input has {c}"
            )
    else:
        k, *taps = numbers("--output_channels", [1]) + numbers("--filter_dims", [rank])
    geometry = numbers("--pads_strides_dilations", [3 * rank], (0,) * rank + (1,) * 2 * rank)
    axes = {"input": tuple(sizes), "filter": tuple(taps)}
    axes |= {"pad": geometry[:rank], "stride": geometry[rank:-rank], "dilation": geometry[-rank:]}
    axes["output_pad"] = numbers("--trans_output_pads", [rank], (0,) * rank)
    if not transposed:
        axes |= layers.mode_padding(text("--pmode") or "default", axes)
    enabled = [name for name, flag in zip(DIRECTIONS, _DISABLE_FLAGS, strict=True) if flag not in flags]
    if not enabled:
        raise ValueError("all three directions are disabled")
    channels_last, notes = layers.settle_layout(*map(text, LAYOUT_FLAGS))
    directions = layers.convolution_fields(
        [name for name in enabled if name in layers.all_directions(dtypes[0])] or enabled,
        transposed=transposed,
        dtype=dtypes[0],
        channels_last=channels_last,
        n=n,
        c=c,
        k=k,
        groups=groups,
        deterministic=text("--deterministic").lower() not in ("", "0", "false"),
        **axes,
    )
    return Description(directions, notes)
