"""JSON that is not one value a line: an array, an indented object, a profiler trace, or several of those."""

import io
import json
import re

from tuner.workloads.rows import json_items
from tuner.workloads.text import read_json_item, read_text
from tuner.workloads.traces import is_event, read_trace, without_other_events
from tuner.workloads.workload import Workload

# Before a value may stand what a paste from a chat or an edit by hand leaves.
_VALUE = re.compile(r'(?:\s|(?:```|//|#).*)*+(?=(\[[\s\[]*[{"]|\{.*"traceEvents")|(\{(?=\s*")[^\r\n]*))')


def starts_document(head: str) -> bool:
    """An object that closes in its first line is left to the reader of lines."""
    start = _VALUE.match(head)
    return start is not None and bool(start[1] or start[2].count("{") > start[2].count("}"))


def read_document(workload: Workload, name: str, text: str) -> None:
    """What follows the JSON is read as lines, since a log may begin with its settings."""
    # Not strict: the profiler leaves control characters in its strings.
    decoder, end = json.JSONDecoder(object_hook=without_other_events, strict=False), 0
    while start := _VALUE.match(text, end):
        try:
            value, end = decoder.raw_decode(text, start.end())
        except (ValueError, RecursionError) as error:
            workload.reject(name, f"not valid JSON: {error}")
            end = len(text) if '"traceEvents"' in text else end  # a trace's lines hold no layers
            break
        if isinstance(value, list) and any(map(is_event, value)):
            value = {"traceEvents": value}  # the profiler once wrote a bare array
        if isinstance(value, dict) and "traceEvents" in value:
            read_trace(workload, name, value)
            continue
        for item in json_items(value):
            try:
                workload.take(name, *read_json_item(item))
            except ValueError as error:
                workload.reject(f"{name}: {item!s:.80}...", error)
    read_text(workload, name, io.StringIO(text[end:]), first_line=text.count("\n", 0, end) + 1)
