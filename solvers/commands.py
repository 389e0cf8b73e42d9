"""Reads MIOpenDriver, test_conv2d and test_conv3d command lines."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from solvers.problem import DIRECTIONS, Problem

_BASES = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16", "convint8": "int8"}
_TEST_TYPES = {"--float": "fp32", "--half": "fp16", "--bfloat16": "bf16", "--int8": "int8"}
_CHANNELS_LAST = {"NCHW": False, "NCDHW": False, "NHWC": True, "NDHWC": True}
_LAYOUT_FLAGS = ("--in_layout", "--fil_layout", "--out_layout")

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
_LONG_NAMES = {name: long for short, long, _ in _DRIVER_FLAGS for name in (short, long)}
_SHAPE_FLAGS = frozenset(long for _, long, _ in _DRIVER_FLAGS[:9])
_RUN_CONTROLS = frozenset((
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
_DISABLE_FLAGS = ("--disable-forward", "--disable-backward-data", "--disable-backward-weights")
_TEST_SWITCHES = frozenset((
    *_TEST_TYPES, *_DISABLE_FLAGS, "--double", "--search", "--generate-float", "--all", "--verbose", "-v",
    "--time", "--disable-validation", "--disable-verification-cache",
))  # fmt: skip
_TEST_OPTIONS = frozenset((
    *_LAYOUT_FLAGS, "--input", "--weights", "--pads_strides_dilations", "--trans_output_pads", "--cmode",
    "--pmode", "--group-count", "--batch_size", "--input_channels", "--output_channels",
    "--spatial_dim_elements", "--filter_dims", "--deterministic", "--tensor_vect", "--vector_length",
    "--output_type", "--enable-fdb", "--preallocate", "--tolerance", "-t", "--batch-factor", "-n", "--limit",
    "--repeat",
))  # fmt: skip

_PROGRAM = re.compile(r"(MIOpenDriver|test_(?:immed_)?conv[23]d)(?:\.exe)?[\"']?\s+(?=[-\w])")
_BARE_DRIVER = re.compile(r"\s*(?:[$>]\s+)?[\"'`]?(?=conv\w*\s+-[-A-Za-z!@$#^%_])")
_OLD_LOG_PREFIX = re.compile(r"miopen(?:Find)?Convolution(Forward|BackwardData|BackwardWeights)")
_PREFIX_MASKS = {"Forward": "1", "BackwardData": "2", "BackwardWeights": "4"}
_SHELL_MARKS = re.compile(r"[\\\"'`|;<>&#]")
_QUOTED_WORD = re.compile(r"(?<!\S)([\"'])(\S+?)\1|\\(?=[!#$&])")
_END_OF_COMMAND = re.compile(r"(?:\s\d)?>|[\"'`|;<]|(?<!-)[&#]|\\[n\"]")


class Command(NamedTuple):
    """One command cut out of a line. `operation` is the driver's base word, or the test's name."""

    operation: str
    arguments: str

    @property
    def is_convolution(self) -> bool:
        return "conv" in self.operation.lower() or self.operation.startswith("-")


class Reading(NamedTuple):
    """A command's problems, and remarks on what was not taken as written."""

    problems: list[Problem]
    notes: list[str]


def parse_command(text: str) -> list[Problem]:
    """The problems of one command line, one for each direction that it runs."""
    text = re.sub(r"\\\r?\n", " ", text)
    if text.lstrip().startswith("-") and re.search(r"--input\b|--spatial_dim_elements", text):
        text = f"test_conv2d {text}"
    commands = list(find_commands(text))
    if len(commands) != 1 or not commands[0].is_convolution:
        raise ValueError(
            f"{text[:200]!r} is not a problem key or one convolution command,"
            " such as 'convfp16 -n 8 -c 16 -H 14 -W 14 -k 32 -y 3 -x 3 -F 1'"
        )
    return read_command(commands[0]).problems


def find_commands(line: str) -> Iterator[Command]:
    """The commands in a line, without the log prefix, prose, quotes or shell syntax around them."""
    prefix, *rest = _PROGRAM.split(line)
    if not rest and (bare := _BARE_DRIVER.match(line)):
        rest = ["MIOpenDriver", line[bare.end() :]]
    for program, arguments in zip(rest[::2], rest[1::2], strict=True):
        if _SHELL_MARKS.search(arguments):
            arguments = _END_OF_COMMAND.split(_QUOTED_WORD.sub(r"\2", arguments), maxsplit=1)[0]
        arguments = arguments.rstrip().rstrip(".,)")
        if program != "MIOpenDriver":
            if arguments.startswith("-"):
                yield Command(program, arguments)
            continue
        base, *others = arguments.split(maxsplit=1)
        arguments = "".join(others)
        if base.lower().startswith("conv") and (api_call := _OLD_LOG_PREFIX.search(prefix)):
            arguments = f"-F {_PREFIX_MASKS[api_call[1]]} {arguments}"  # a later -F wins
        if arguments.startswith("-") or base.startswith("-") or base in _BASES:
            yield Command(base, arguments)


def read_command(command: Command) -> Reading:
    """Raises ValueError for whatever the line leaves in doubt, where MIOpen would guess."""
    words = command.arguments.split()
    if command.operation.startswith("test_"):
        return _read_test(words)
    if command.operation not in _BASES:
        raise ValueError(
            f"the driver's first word must be {', '.join(_BASES)}, not {command.operation!r:.40}"
        )
    return _read_driver(_BASES[command.operation], words)


def continues_command(line: str) -> bool:
    """Whether a line holds only the tail of a command, as when a long one has been wrapped."""
    words = line.split(maxsplit=3)[:3]
    if words and (words[0] == ">" or words[0].isdecimal() or words[0] in ("conv", "trans", *_CHANNELS_LAST)):
        del words[0]
    return bool(words) and (words[0] in _LONG_NAMES or words[0] in _TEST_OPTIONS | _TEST_SWITCHES)


def _is_flag(word: str) -> bool:
    return word[0] == "-" and not word[1:2].isdigit()


def _integer(flag: str, word: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,12}", word):
        raise ValueError(f"{flag} needs an integer of at most 12 digits, not {word!r:.40}")
    return int(word)


def _driver_flags(words: list[str]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    index = 0
    while index < len(words):
        flag = words[index]
        value = words[index + 1] if index + 1 < len(words) and not _is_flag(words[index + 1]) else None
        if name := _LONG_NAMES.get(flag):
            if value is None:
                raise ValueError(f"{flag} has no value")
            given[name] = _integer(flag, value) if isinstance(_DEFAULTS[name], int) else value
        elif flag not in _RUN_CONTROLS:
            raise ValueError(f"unknown flag {flag!r:.40}" if _is_flag(flag) else f"stray word {flag!r:.40}")
        index += 1 if value is None else 2
    return given


def _read_driver(dtype: str, words: list[str]) -> Reading:
    given = _driver_flags(words)
    if _SHAPE_FLAGS.isdisjoint(given):
        raise ValueError("the command has no shape flag (-n, -c, -H, -W, -k, -y, -x)")
    flags = _DEFAULTS | given
    for name in ("--tensor_vect", "--vector_length", "--in_cast_type", "--wei_cast_type", "--out_cast_type"):
        if flags[name] != _DEFAULTS[name]:
            raise ValueError(f"{name} {flags[name]!s:.40} is not supported")
    rank, mask = flags["--spatial_dim"], flags["--forw"]
    if rank not in (2, 3):
        raise ValueError(f"--spatial_dim must be 2 or 3, not {rank}")
    if not 0 <= mask <= 7:
        raise ValueError(f"-F must be a sum of 1, 2 and 4, or 0 for all three, not {mask}")
    if rank == 2 and "D" in flags["--in_layout"].upper():
        raise ValueError(f"layout {flags['--in_layout']!s:.40} needs --spatial_dim 3")
    channels_last, notes = settle_layout([flags[name] for name in _LAYOUT_FLAGS])
    if "--spatial_dim" not in given and given.get("--in_d", 1) > 1:
        notes.append("depth flags do nothing without --spatial_dim 3")
    axes = {name: tuple(flags[stem + axis] for axis in "dhw"[-rank:]) for name, stem in _AXIS_FLAGS.items()}
    transposed = _is_transposed(flags["--mode"])
    if transposed and flags["--group_count"] > 1:
        notes.append("-k is taken as all groups' channels; MIOpen's log prints one group's for -m trans")
    if not transposed:
        axes["pad"] = _padding(flags["--pad_mode"], axes)
    problems = convolution_problems(
        [name for bit, name in enumerate(DIRECTIONS) if mask >> bit & 1] or _all_directions(dtype),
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
    return Reading(problems, notes)


def _test_flags(words: list[str]) -> dict[str, list[str]]:
    flags: dict[str, list[str]] = {}
    flag = ""
    for word in words:
        if word in _TEST_SWITCHES or word in _TEST_OPTIONS:
            flag, flags[word] = word, []
        elif _is_flag(word):
            raise ValueError(f"unknown flag {word!r:.40}")
        elif flag in _TEST_OPTIONS:
            flags[flag].append(word.removesuffix(","))
        else:
            raise ValueError(f"stray word {word!r:.40}")
    return flags


def _read_test(words: list[str]) -> Reading:
    flags = _test_flags(words)

    def numbers(flag: str, counts: Sequence[int], default: tuple[int, ...] = ()) -> tuple[int, ...]:
        if flag not in flags and default:
            return default
        if flag not in flags:
            raise ValueError(f"the command has no {flag}: give its shape with --input and --weights")
        if len(flags[flag]) not in counts:
            raise ValueError(f"{flag} needs {' or '.join(map(str, counts))} numbers, not {len(flags[flag])}")
        return tuple(_integer(flag, word) for word in flags[flag])

    def text(flag: str) -> str:
        return " ".join(flags.get(flag, ()))

    dtypes = [dtype for flag, dtype in _TEST_TYPES.items() if flag in flags] or ["fp32"]
    if "--double" in flags or len(dtypes) > 1:
        raise ValueError(f"the type must be one of {', '.join(_TEST_TYPES)}")
    if numbers("--tensor_vect", [1], (0,)) != (0,) or "CHWN" in text("--fil_layout").upper():
        raise ValueError("vectorised and CHWN tensors are not supported")
    transposed = _is_transposed(text("--cmode") or "conv")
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
        axes["pad"] = _padding(text("--pmode") or "default", axes)
        if text("--pmode").lower() == "same" and _pad_mode_acts(axes):  # the library keeps an odd remainder
            axes["output"] = tuple(-(-size // s) for size, s in zip(sizes, axes["stride"], strict=True))
    enabled = [name for name, flag in zip(DIRECTIONS, _DISABLE_FLAGS, strict=True) if flag not in flags]
    if not enabled:
        raise ValueError("all three directions are disabled")
    channels_last, notes = settle_layout([text(name) for name in _LAYOUT_FLAGS])
    problems = convolution_problems(
        [name for name in enabled if name in _all_directions(dtypes[0])] or enabled,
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
    return Reading(problems, notes)


def _all_directions(dtype: str) -> Sequence[str]:
    return DIRECTIONS[:1] if dtype == "int8" else DIRECTIONS


def _is_transposed(mode: str) -> bool:
    if mode.lower() not in ("conv", "convolution", "trans", "transpose"):
        raise ValueError(f"the mode must be conv or trans, not {mode!r:.40}")
    return mode.lower().startswith("trans")


def _pad_mode_acts(axes: dict[str, tuple[int, ...]]) -> bool:
    return min(axes["stride"]) > 0 and 1 in (max(axes["dilation"]), max(axes["filter"]))


def _padding(mode: str, axes: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
    if mode.lower() not in ("default", "same", "valid"):
        raise ValueError(f"the pad mode must be default, same or valid, not {mode!r:.40}")
    if mode.lower() == "default" or not _pad_mode_acts(axes):
        return axes["pad"]
    if mode.lower() == "valid":
        return (0,) * len(axes["pad"])
    sizes = zip(axes["input"], axes["filter"], axes["stride"], strict=True)
    return tuple(max(taps - (size % stride or stride), 0) // 2 for size, taps, stride in sizes)


def settle_layout(layouts: Sequence[str]) -> tuple[bool, list[str]]:
    """Whether the first of these layouts is channels-last, and a note if the others differ."""
    names = [layout.upper() or "NCHW" for layout in layouts]
    if names[0] not in _CHANNELS_LAST:
        raise ValueError(f"the layout must be one of {', '.join(_CHANNELS_LAST)}, not {layouts[0]!r:.40}")
    channels_last = _CHANNELS_LAST[names[0]]
    agree = all(_CHANNELS_LAST.get(name) == channels_last for name in names)
    return channels_last, [] if agree else ["the tensors' layouts differ, so the input's is used for all"]


def convolution_problems(directions: Sequence[str], *, transposed: bool, **fields: Any) -> list[Problem]:
    """One problem a direction. A transposed layer, described by the tensor fed in and the channels that it
    produces, becomes the ordinary convolution that leads back."""
    output_pad = fields.pop("output_pad")
    if transposed:
        axes = list(
            zip(*(fields[name] for name in ("input", "filter", "pad", "stride", "dilation")), strict=True)
        )
        if any(not 0 <= extra < max(s, d, 1) for extra, (*_, s, d) in zip(output_pad, axes, strict=True)):
            raise ValueError(f"the output padding {output_pad} must be less than the stride or the dilation")
        sizes = [s * (i - 1) + d * (f - 1) + 1 - 2 * p for i, f, p, s, d in axes]
        produced = tuple(size + extra for size, extra in zip(sizes, output_pad, strict=True))
        if min(produced) < 1:
            raise ValueError(f"the transposed output would have the size {produced}")
        fields |= {"c": fields["k"], "k": fields["c"], "input": produced, "output": fields["input"]}
        directions = [{"fwd": "bwd-data", "bwd-data": "fwd"}.get(name, name) for name in directions]
    return [Problem(direction=direction, **fields) for direction in directions]
