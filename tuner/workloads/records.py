"""Problems as named fields: the rows of `problems --json`, and of a CSV file."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from solvers.buffers import DIRECTIONS
from solvers.commands import only_command, starts_command
from solvers.commands.layers import settle_layout
from solvers.ops.conv import output_size
from solvers.problem import Problem
from solvers.reading import Reading, convolution_problems, read_command

KEY = re.compile(rf"(?i:(?<![-\w])(?:{'|'.join(DIRECTIONS)})-)(?=[-\w]{{0,40}}-[nN]\d|fp\d|bf\d|int8)[-\w]*")
_SCALARS = ("direction", "dtype", "layout", "n", "c", "k", "groups")
_AXES = ("input", "filter", "pad", "stride", "dilation", "output")
_SWITCHES = ("bias", "residual", "scale", "tf32", "deterministic")
_EXTRAS = (*_SWITCHES, "activation", "out_dtype", "alignment_bytes")
_LABELS = ("", "name", "layer", "model", "note", "notes", "comment")
_NUMBERS = ("n", "c", "k", "groups", "alignment_bytes")
_REQUIRED = ("n", "c", "k", "input", "filter")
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
    **dict.fromkeys(_EXTRAS, ""),
}
_FIELDS = {
    name.replace("_", "") + suffix: field + (f"_{suffix[0]}" if suffix else "")
    for field, names in _FIELD_NAMES.items()
    for name in (field, *names.split())
    for suffix in (("", "d", "h", "w", "depth", "height", "width") if field in _AXIS_DEFAULTS else ("",))
}
# What these letters mean differs between MIOpen, cuDNN and papers.
_AMBIGUOUS = {
    "p": "pad or pad_h", "q": "pad_w", "s": "stride or filter_w", "d": "dilation or input_d",
    "l": "dilation_h", "j": "dilation_w", "t": "filter_d", "f": "filter or direction",
}  # fmt: skip
_WORDS: dict[str, dict[Any, str]] = {
    "direction": {
        "fwd": "forward fprop f",
        "bwd-data": "backwarddata dgrad b",
        "bwd-weights": "backwardweights bwdweight wgrad wrw w",
    },
    "dtype": {
        "fp32": "float32 float",
        "fp16": "float16 half",
        "bf16": "bfloat16 bfp16",
        "int8": "",
        "fp8": "float8 e4m3 float8e4m3fn",
    },
    "switch": {True: "1 yes y trans", False: "0 no n conv"},
}


def problem_record(problem: Problem, count: int) -> dict[str, Any]:
    return {
        "key": problem.key,
        "count": count,
        **{name: getattr(problem, name) for name in _SCALARS},
        **{name: list(getattr(problem, name)[-problem.rank :]) for name in _AXES},
        **{name: getattr(problem, name) for name in _EXTRAS},
    }


@lru_cache(maxsize=1024)
def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def names_key(name: str) -> bool:
    return _FIELDS.get(_plain(name)) == "key"


def _shape_fields(names: Iterable[str]) -> list[str]:
    fields = (_FIELDS[name].split("_")[0] for name in _FIELDS.keys() & map(_plain, names))
    return [field for field in fields if field in _REQUIRED]


def describes_shape(names: Iterable[str]) -> bool:
    """Whether three of these names are fields of a shape. A batch and an image's size could be anything's."""
    return len(fields := _shape_fields(names)) >= 3 and not {"n", "input"}.issuperset(fields)


def describes_layer(names: Iterable[str]) -> bool:
    """Whether these names leave no doubt, as they give every field that is required."""
    return set(_shape_fields(names)).issuperset(_REQUIRED)


def holds_problem(text: str) -> bool:
    return bool(KEY.search(text) or starts_command(text))


def _is_record(value: dict[str, Any]) -> bool:
    keys = [str(value[name]) for name in value if names_key(name)]
    return describes_shape(value) or any(KEY.match(key) or starts_command(key) for key in keys)


def json_statements(value: Any) -> Iterator[dict[str, Any] | str]:
    """Each object that is meant as a problem, and each line of text outside those."""
    if isinstance(value, dict) and _is_record(value):
        yield value
    elif isinstance(value, dict):
        yield from json_statements([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from json_statements(each)
    elif isinstance(value, str):
        yield from filter(None, map(str.strip, value.splitlines()))


def unused_note(kind: str, names: Sequence[str]) -> list[str]:
    """A misspelt name would otherwise leave its field at the default, unnoticed."""
    named = zip(names, field_names(tuple(names)), strict=True)
    unused = ", ".join(repr(name) for name, field in named if not field and name.lower() not in _LABELS)
    return [f"{kind} not used: {unused:.400}"] if unused else []


@lru_cache(maxsize=64)
def field_names(names: tuple[str, ...]) -> tuple[str | None, ...]:
    """The field that each column holds, if any."""
    plain = list(map(_plain, names))
    known = _FIELDS | ({"s": "filter_w"} if "r" in plain else {})
    fields = tuple(known.get(name) for name in plain)
    for name, word, field in zip(names, plain, fields, strict=True):
        if field is None and word in _AMBIGUOUS:
            raise ValueError(f"the column {name!r} is ambiguous: call it {_AMBIGUOUS[word]}, or remove it")
        if field and (first := fields.index(field)) != len(fields) - 1 - fields[::-1].index(field):
            twin = names[fields.index(field, first + 1)]
            raise ValueError(f"the columns {names[first]!r} and {twin!r} both give {field}")
    return fields


def read_record(fields: Iterable[str | None], values: Iterable[Any]) -> tuple[Reading, int]:
    """A row's problems, and their count. Values are text, or what JSON holds."""
    cells = (value.strip() if isinstance(value, str) else value for value in values)
    row = {
        field: cell for field, cell in zip(fields, cells, strict=False) if field and cell not in (None, "")
    }
    count = _number("count", row.get("count", 1))
    if count < 1:
        raise ValueError("count must be at least 1")
    if "key" not in row:
        return _described(row), count
    problems, notes = read_line(str(row["key"]).strip("`"))
    if not (agreeing := [problem for problem in problems if _agrees(row, problem)]):
        raise ValueError("the key and the other fields disagree: remove the key to use the fields")
    return Reading(agreeing, notes), count


def read_line(text: str) -> Reading:
    """One key or one command."""
    if text.startswith(DIRECTIONS):
        return Reading([Problem.from_key(text)], [])
    return read_command(only_command(text))


def _agrees(row: Mapping[str, Any], problem: Problem) -> bool:
    """An edit beside a key must not be lost."""
    own = problem_record(problem, 1)
    edits = {name: value for name, value in row.items() if name != "count" and own.get(name) != value}
    if edits.keys() <= {"key"}:
        return True
    split = {name.rpartition("_")[0] for name in row}
    whole = {name: value for name, value in own.items() if name not in split and value is not None}
    return problem in _described(whole | edits).problems


def _described(row: Mapping[str, Any]) -> Reading:
    for name in ("n", "c", "k"):
        if name not in row:
            raise ValueError(f"{name} is missing")
    layout = str(row.get("layout", "NCHW"))
    channels_last, _ = settle_layout("NHWC" if "channelslast" in _plain(layout) else layout)
    axes = _axes(row, volume="D" in layout.upper())
    activation = str(row.get("activation", "none")).lower()
    transposed = _word("transposed", row.get("transposed", False), "switch")
    if "output" in row:
        axes["output"] = _per_axis("output", _sizes("output", row["output"]), len(axes["input"]))
    problems = convolution_problems(
        [_word("direction", row.get("direction", "fwd"), "direction")],
        transposed=transposed,
        dtype=_word("dtype", row.get("dtype", "fp32"), "dtype"),
        channels_last=channels_last,
        activation=None if activation == "none" else activation,
        out_dtype=_word("out_dtype", row["out_dtype"], "dtype") if "out_dtype" in row else None,
        **{name: _number(name, row[name]) for name in row.keys() & _NUMBERS},
        **{name: _word(name, row[name], "switch") for name in row.keys() & _SWITCHES},
        **axes,
    )
    if (output := axes.get("output")) and transposed:
        if output != (produced := problems[0].input[-len(output) :]):
            raise ValueError(f"output is {output}, but the other fields give {produced}: set output_padding")
    elif output and output != tuple(map(output_size, *(axes[name] for name in _AXES[:5]))):
        return Reading(problems, ["output differs from what the padding gives, so it sets the end's padding"])
    return Reading(problems, [])


def _axes(row: Mapping[str, Any], volume: bool) -> dict[str, tuple[int, ...]]:
    whole = {name: _sizes(name, row[name]) for name in _AXIS_DEFAULTS if name in row}
    parts = {name: _number(name, row[name]) for name in row if name[:-2] in _AXIS_DEFAULTS}
    deep = parts.get("input_d", 1) > 1 or parts.get("filter_d", 1) > 1 or parts.get("pad_d", 0) > 0
    ranks = [len(sizes) for sizes in whole.values() if isinstance(sizes, tuple)]
    rank = 3 if deep or volume else min(max(ranks, default=2), 3)
    axes = {}
    for name, default in _AXIS_DEFAULTS.items():
        columns = [f"{name}_{axis}" for axis in "dhw"[-rank:]]
        given = [column for column in columns if column in parts]
        if name in whole and given:
            raise ValueError(f"both {name} and {given[0]} are given")
        if name in whole:
            axes[name] = _per_axis(name, whole[name], rank)
        elif default is None and given != columns:
            raise ValueError(f"{min(set(columns) - set(given)) if given else name} is missing")
        else:
            axes[name] = tuple(parts.get(column, default or 0) for column in columns)
    return axes


def _per_axis(name: str, sizes: int | tuple[int, ...], rank: int) -> tuple[int, ...]:
    if isinstance(sizes, int):
        return (sizes,) * rank
    if len(sizes) != rank:
        raise ValueError(f"{name} must have {rank} entries, one per spatial axis, not {len(sizes)}")
    return sizes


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


def _word(name: str, value: Any, kind: str) -> Any:
    word = _plain(str(value).removesuffix(".0").removeprefix("torch."))
    for meaning, spellings in _WORDS[kind].items():
        if word == _plain(str(meaning)) or word in spellings.split():
            return meaning
    raise ValueError(f"{name} must be one of {', '.join(map(str, _WORDS[kind])).lower()}, not {value!r:.40}")
