"""Problems as named fields: the rows of `problems --json`, and of a CSV file."""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from solvers.buffers import DIRECTIONS
from solvers.commands import only_command, starts_command
from solvers.commands.layers import Axes, convolution_fields, settle_layout
from solvers.ops.conv import ACTIVATIONS, LATE_STEPS, Conv
from solvers.ops.norm import KINDS, Norm
from solvers.problem import Problem, operation_of
from tuner.workloads.workload import Reading, read_command, read_key

KEY = re.compile(
    rf"(?i:\b(?<!-)(?:{'|'.join(DIRECTIONS)}|norm-[a-z]+)-)(?=[-\w]{{0,40}}-[nN]\d|fp\d|bf\d|int8)[-\w]*"
)
_SCALARS = ("direction", "dtype", "layout", "n", "c", "k", "groups")
_AXES = ("input", "filter", "pad", "stride", "dilation", "output")
_SWITCHES = ("bias", "residual", "scale", *LATE_STEPS, "tf32", "deterministic")
_EXTRAS = (*_SWITCHES, "activation", "out_dtype", "alignment_bytes")
_NORM_SWITCHES = ("training", "weight", "running", "shift", "parameter_gradients")
# Beside a convolution, these names are the user's own. They only count in a table that has `pixels`.
_NORM_ONLY = ("kind", "pixels", *_NORM_SWITCHES, "parameter_dtype", "statistics_dtype")
_NORM_FIELDS = tuple(field.name for field in dataclasses.fields(Norm) if field.name != "channels_last")
_LABELS = ("", "operation", "name", "layer", "model", "note", "notes", "comment")
_NUMBERS = ("n", "c", "k", "groups", "alignment_bytes")
_REQUIRED = {"n", "c", "k", "input", "filter"}
_NORM_REQUIRED = {"n", "c", "pixels"}
_AXIS_DEFAULTS = {"input": None, "filter": None, "pad": 0, "stride": 1, "dilation": 1, "output_pad": 0}

# Names are compared without case, spaces or punctuation. A per-axis name also comes with _d, _h or _w.
_FIELD_NAMES = {
    "key": "problem command cmd",
    "count": "calls repeats occurrences",
    "direction": "dir pass",
    "dtype": "datatype precision",
    "layout": "inlayout memoryformat",
    "n": "batch batchsize",
    "c": "inchannels inputchannels cin",
    "k": "outchannels outputchannels cout",
    "groups": "g group groupcount",
    "input": "in inputsize",
    "filter": "fil filtersize kernel kernelsize",
    "pad": "pads padding",
    "stride": "strides convstride",
    "dilation": "dilations",
    "output": "outputsize",
    "output_pad": "outputpadding transoutputpad",
    "input_d": "depth di",
    "input_h": "h height hi",
    "input_w": "w width wi",
    "filter_d": "kd",
    "filter_h": "kh r y",
    "filter_w": "kw x",
    "stride_h": "u",
    "stride_w": "v",
    "transposed": "transpose mode",
    **dict.fromkeys((*_EXTRAS, *_NORM_ONLY), ""),
}
_FIELDS = {
    name.replace("_", "") + suffix: field + (f"_{suffix[0]}" if suffix else "")
    for field, names in _FIELD_NAMES.items()
    for name in (field, *names.split())
    for suffix in (("", "d", "h", "w", "depth", "height", "width") if field in _AXIS_DEFAULTS else ("",))
}
_STEMS = {name: field.split("_")[0] for name, field in _FIELDS.items()}
_SHAPE_FIELDS = {name: stem for name, stem in _STEMS.items() if stem in _REQUIRED | _NORM_REQUIRED}
# What these letters mean differs between MIOpen, cuDNN and papers.
_AMBIGUOUS = {
    "p": "pad or pad_h", "q": "pad_w", "s": "stride or filter_w", "d": "dilation or input_d",
    "l": "dilation_h", "j": "dilation_w", "t": "filter_d", "f": "filter or direction",
}  # fmt: skip
_TYPES = {
    "fp32": "float32 float", "fp16": "float16 half", "bf16": "bfloat16 bfp16",
    "int8": "", "fp8": "float8 e4m3 float8e4m3fn",
}  # fmt: skip
# The fields that hold a word: each value, with its other spellings.
_WORDS: dict[str, dict[Any, str]] = {
    "direction": {
        "fwd": "forward fprop f",
        "bwd-data": "backwarddata dgrad b",
        "bwd-weights": "backwardweights bwdweight wgrad wrw w",
        "bwd": "backward",
    },
    **dict.fromkeys(("dtype", "out_dtype", "parameter_dtype", "statistics_dtype"), _TYPES),
    "kind": dict.fromkeys((*KINDS, "instance"), ""),
    "activation": dict.fromkeys((None, *ACTIVATIONS), ""),
    **{
        name: {True: "1 yes y trans", False: "0 no n conv"}
        for name in (*_SWITCHES, *_NORM_SWITCHES, "transposed")
    },
}


def problem_row(problem: Problem, count: int) -> dict[str, Any]:
    row = {"key": problem.key, "count": count, "operation": problem.operation}
    if isinstance(problem, Norm):
        return row | {name: getattr(problem, name) for name in ("layout", *_NORM_FIELDS)}
    if isinstance(problem, Conv):
        row |= {name: getattr(problem, name) for name in _SCALARS}
        row |= {name: list(getattr(problem, name)[-problem.rank :]) for name in _AXES}
        row |= {name: getattr(problem, name) for name in _EXTRAS}
    return row


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def key_name(names: Iterable[str]) -> str:
    """Which of these names is that of a key or a command, if any."""
    return next((name for name in names if _FIELDS.get(_plain(name)) == "key"), "")


def _shape_fields(names: Iterable[str]) -> list[str]:
    return [_SHAPE_FIELDS[name] for name in _SHAPE_FIELDS.keys() & map(_plain, names)]


def describes_shape(names: Iterable[str]) -> bool:
    """Whether three of these names are fields of a shape. A batch and an image's size could be anything's."""
    return len(fields := _shape_fields(names)) >= 3 and not {"n", "input", "pixels"}.issuperset(fields)


def describes_layer(names: Iterable[str]) -> bool:
    """Whether these names leave no doubt, as they give every field that is required."""
    return (fields := set(_shape_fields(names))) >= _REQUIRED or fields >= _NORM_REQUIRED


def holds_problem(text: str) -> bool:
    return bool(KEY.search(text) or starts_command(text))


def json_items(value: Any) -> Iterator[dict[str, Any] | str]:
    """Each object that is meant as a problem, and each line of text outside those."""
    if isinstance(value, str):
        yield from map(str.strip, value.splitlines())
    elif isinstance(value, dict) and (
        describes_shape(value) or holds_problem(str(value.get(key_name(value))))
    ):
        yield value
    elif isinstance(value, dict | list):
        for child in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from json_items(child)


def unused_note(kind: str, names: Sequence[str]) -> list[str]:
    """A misspelt name would otherwise leave its field at the default, unnoticed."""
    named = zip(names, field_names(tuple(names)), strict=True)
    unused = ", ".join(repr(name) for name, field in named if not field and name.lower() not in _LABELS)
    return [f"{kind} not used: {unused:.400}"] if unused else []


@lru_cache(maxsize=64)
def field_names(names: tuple[str, ...]) -> tuple[str | None, ...]:
    """The field that each column holds, if any."""
    plain = list(map(_plain, names))
    known = {word: field for word, field in _FIELDS.items() if field not in _NORM_ONLY or "pixels" in plain}
    fields = tuple("filter_w" if word == "s" and "r" in plain else known.get(word) for word in plain)
    for name, word, field in zip(names, plain, fields, strict=True):
        if field is None and word in _AMBIGUOUS:
            raise ValueError(f"the column {name!r} is ambiguous: call it {_AMBIGUOUS[word]}, or remove it")
        if field and len(twins := [a for a, b in zip(names, fields, strict=True) if b == field]) > 1:
            raise ValueError(f"the columns {twins[0]!r} and {twins[1]!r} both give {field}")
    return fields


def read_object(named: dict[str, Any]) -> Reading:
    fields = field_names(names := tuple(named))
    return read_row(fields, named.values(), [] if "key" in fields else unused_note("fields", names))


def read_row(fields: Iterable[str | None], values: Iterable[Any], notes: list[str]) -> Reading:
    """Values are text, or what JSON holds."""
    row = {name: cell for name, cell in zip(fields, values, strict=False) if name and cell not in (None, "")}
    if (count := _number("count", row.pop("count", 1))) < 1:
        raise ValueError("count must be at least 1")
    key = str(row.pop("key", "")).strip("` ")
    reading = read_one(key) if key else _described(row)
    if not (problems := [problem for problem in reading.problems if not key or _agrees(row, problem)]):
        raise ValueError("the key and the other fields disagree: remove the key to use the fields")
    return Reading(problems, [*reading.notes, *notes], count)


def read_one(text: str) -> Reading:
    """One key or one command."""
    return Reading([read_key(text)]) if operation_of(text) else read_command(only_command(text))


def _agrees(row: Mapping[str, Any], problem: Problem) -> bool:
    """An edit beside a key must not be lost."""
    own = problem_row(problem, 1)
    split = {name.rpartition("_")[0] for name in row}
    whole = {name: value for name, value in own.items() if name not in split and value is not None}
    return row.items() <= own.items() or problem in _described({**whole, **row}).problems


def _described(row: Mapping[str, Any]) -> Reading:
    is_norm = "pixels" in row and "k" not in row
    if missing := [name for name in ("n", "c", "pixels" if is_norm else "k") if name not in row]:
        raise ValueError(f"{missing[0]} is missing")
    layout = str(row.get("layout", "NCHW"))
    given = row.keys() & _NORM_FIELDS if is_norm else row.keys() - _NORM_ONLY
    fields = {name: _word(name, row[name]) for name in given & _WORDS.keys()}
    fields |= {name: _number(name, row[name]) for name in given & {*_NUMBERS}}
    fields["channels_last"] = settle_layout("NHWC" if "channelslast" in _plain(layout) else layout)[0]
    if not is_norm:
        return _convolution(fields, _axes(row, volume="D" in layout.upper()))
    kind = fields.setdefault("kind", "group" if "groups" in fields else "batch")
    if kind == "group" and "groups" not in fields:
        raise ValueError("groups is missing")
    if kind != "group" and fields.setdefault("groups", fields["c"]) != fields["c"]:
        raise ValueError(f"groups is given, but the kind is {kind}")
    sizes = re.split(r"\s*[xX\u00d7*]\s*", str(row["pixels"]))
    fields["pixels"] = math.prod(_number("pixels", size) for size in sizes)
    fields["kind"] = "group" if kind == "instance" else kind
    return Reading([Norm(**fields)])


def _convolution(given: dict[str, Any], axes: Axes) -> Reading:
    (fields,) = convolution_fields([given.pop("direction", "fwd")], **given, **axes)
    problem, output = Conv(**fields), axes.get("output")
    if output and given.get("transposed") and output != (produced := fields["input"]):
        raise ValueError(f"output is {output}, but the other fields give {produced}: set output_padding")
    note = "output differs from what the padding gives, so it sets the end's padding"
    return Reading([problem], [note] if output and problem.is_padded_unevenly else [])


def _axes(row: Mapping[str, Any], volume: bool) -> Axes:
    whole = {name: _sizes(name, row[name]) for name in (*_AXIS_DEFAULTS, "output") if name in row}
    parts = {name: _number(name, row[name]) for name in row if name[:-2] in _AXIS_DEFAULTS}
    deep = parts.get("input_d", 1) > 1 or parts.get("filter_d", 1) > 1 or parts.get("pad_d", 0) > 0
    ranks = [len(sizes) for sizes in whole.values() if isinstance(sizes, tuple)]
    rank = 3 if deep or volume else max(ranks, default=2)
    axes = {name: (sizes,) * rank if isinstance(sizes, int) else sizes for name, sizes in whole.items()}
    for name, default in _AXIS_DEFAULTS.items():
        columns = [f"{name}_{axis}" for axis in "dhw"[-rank:]]
        given = [column for column in columns if column in parts]
        if name in whole and given:
            raise ValueError(f"both {name} and {given[0]} are given")
        if name not in whole and default is None and given != columns:
            raise ValueError(f"{min(set(columns) - set(given)) if given else name} is missing")
        if len(axes.setdefault(name, tuple(parts.get(column, default or 0) for column in columns))) != rank:
            raise ValueError(f"{name} must have {rank} entries, one per spatial axis, not {len(axes[name])}")
    return axes


def _sizes(name: str, value: Any) -> int | tuple[int, ...]:
    """One number for every axis, or one each: 3x3, 3 3, (3, 3)."""
    if isinstance(value, list):
        words = value
    else:
        text = str(value)
        if re.fullmatch(r"\d+,0+|\d{1,3},\d{3}|\d{1,2}\s\d{3}", text):
            raise ValueError(f"{name} {text!r} could be one number or two: write it as 1024, or as 1x1024")
        words = re.split(r"\s*[xX\u00d7*,;]\s*|\s+", text.strip("()[] ").removesuffix(","))
        if len(words) == 1 and words[0] == text:
            return _number(name, text)
    if not 1 <= len(words) <= 3:
        raise ValueError(f"{name} must have one to three spatial sizes, not {value!r:.40}")
    return tuple(_number(name, word) for word in words)


def _number(name: str, value: Any) -> int:
    """A whole number as a spreadsheet shows it: 64, 64.0, 6.4E+01 or 1,024, but not the ambiguous 1,000."""
    text = str(value)
    if match := re.fullmatch(r"([0-9]{1,12})(?:[.,]00?)?", text):
        return int(match[1])
    if re.fullmatch(r"[0-9](\.[0-9]{1,12})?[eE]\+?0?[0-9]", text) and float(text).is_integer():
        return int(float(text))
    if re.fullmatch(r"[1-9][0-9]{0,2}(?!,000$)(?:[,'\s][0-9]{3}){1,3}", text):
        return int(re.sub(r"\D", "", text))
    raise ValueError(f"{name} must be a whole number in plain digits, not {value!r:.40}")


def _word(name: str, value: Any) -> Any:
    word = _plain(str(value).removesuffix(".0").removeprefix("torch."))
    for meaning, spellings in _WORDS[name].items():
        if word == _plain(str(meaning)) or word in spellings.split():
            return meaning
    raise ValueError(f"{name} must be one of {', '.join(map(str, _WORDS[name])).lower()}, not {value!r:.40}")
