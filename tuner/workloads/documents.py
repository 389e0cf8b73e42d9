"""JSON that is not one value a line: an array, an indented object, or a profiler trace."""

import io
import json
import re
from collections.abc import Iterator
from typing import Any

from tuner.workloads.records import is_record
from tuner.workloads.text import read_statements, read_text
from tuner.workloads.traces import read_trace, without_other_events
from tuner.workloads.workload import LimitError, Workload

MAX_DOCUMENT_CHARACTERS = 2**31
_AROUND = r"(?:\s|(?:```|//|#).*)*+"  # what a paste from a chat or a hand's edit leaves around the JSON
DOCUMENT_START = re.compile(_AROUND + r'(?:\[\s*[{"]|\{\s*\n|\{.*"(?:schemaVersion|traceEvents)")')
_GAP = re.compile(f"{_AROUND}(?=.)")


def read_document(workload: Workload, name: str, stream: io.TextIOBase) -> None:
    text = stream.read(MAX_DOCUMENT_CHARACTERS + 1)
    if len(text) > MAX_DOCUMENT_CHARACTERS:
        raise LimitError(f"{name}: the JSON is longer than {MAX_DOCUMENT_CHARACTERS:,} characters")
    try:
        documents = list(_documents(text))
        statements = [line for each in documents if not _is_trace(each) for line in _statements(each)]
    except (ValueError, RecursionError) as error:
        found = workload.counts.total()
        if '"traceEvents"' not in text:  # a log may begin with its settings
            read_text(workload, name, io.StringIO(text))
        if workload.counts.total() == found:
            workload.reject(name, f"not valid JSON: {error}")
        return
    for trace in filter(_is_trace, documents):
        read_trace(workload, name, trace)
    read_statements(workload, name, ((f"{name}: {line:.80}", line) for line in statements))


def _documents(text: str) -> Iterator[Any]:
    """There may be several, as `jq` prints them."""
    # Not strict: the profiler leaves control characters in its strings.
    decoder, end = json.JSONDecoder(object_hook=without_other_events, strict=False), 0
    while gap := _GAP.match(text, end):
        document, end = decoder.raw_decode(text, gap.end())
        yield document


def _is_trace(document: Any) -> bool:
    return isinstance(document, dict) and "traceEvents" in document


def _statements(value: Any) -> Iterator[str]:
    """Each record as a line of JSON, and each string outside the records, which may be a key or a command."""
    if is_record(value):
        yield json.dumps(value)
    elif isinstance(value, dict):
        yield from _statements([*value, *value.values()])
    elif isinstance(value, list):
        for each in value:
            yield from _statements(each)
    elif isinstance(value, str):
        yield from filter(None, map(str.strip, value.splitlines()))
