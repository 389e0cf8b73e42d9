"""JSON that is not one value a line: an array, an indented object, or a profiler trace."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from tuner.workloads.records import json_statements
from tuner.workloads.text import read_statements, read_text
from tuner.workloads.traces import read_trace, without_other_events
from tuner.workloads.workload import Workload

_AROUND = r"(?:\s|(?:```|//|#).*)*+"  # what a paste from a chat or a hand's edit leaves around the JSON
_START = re.compile(_AROUND + r'(?:(\[[\s\[]*[{"]|\{.*"traceEvents")|(\{[^\r\n]*))')
_GAP = re.compile(f"{_AROUND}(?=.)")


def starts_document(head: str) -> bool:
    """An object that closes in its first line is left to the reader of lines."""
    start = _START.match(head)
    return start is not None and bool(start[1] or start[2].count("{") > start[2].count("}"))


def read_document(workload: Workload, name: str, text: str) -> None:
    try:
        documents = list(_documents(text))
        statements = json_statements([each for each in documents if not _is_trace(each)])
        lines = [each if isinstance(each, str) else json.dumps(each) for each in statements]
    except (ValueError, RecursionError) as error:
        found, reported = workload.counts.total(), len(workload.errors)
        if '"traceEvents"' not in text:  # a log may begin with its settings
            read_text(workload, name, io.StringIO(text))
        if workload.counts.total() == found:
            workload.errors.insert(reported, f"{name}: not valid JSON: {error}")  # the cause of the others
        return
    for trace in filter(_is_trace, documents):
        read_trace(workload, name, trace)
    read_statements(workload, name, ((f"{name}: {line:.80}", line) for line in lines))


def _documents(text: str) -> Iterator[Any]:
    """There may be several, as `jq` prints them."""
    # Not strict: the profiler leaves control characters in its strings.
    decoder, end = json.JSONDecoder(object_hook=without_other_events, strict=False), 0
    while gap := _GAP.match(text, end):
        document, end = decoder.raw_decode(text, gap.end())
        yield document


def _is_trace(document: Any) -> bool:
    return isinstance(document, dict) and "traceEvents" in document
