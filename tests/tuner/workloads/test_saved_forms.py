"""The same two layers, as people paste, pack and print them."""

import bz2
import gzip
import io
import itertools
import json
import lzma
import tracemalloc
import zipfile

import pytest

from tuner.workloads import LimitError, read_workload

LINES = [
    "conv -n 2 -c 8 -H 14 -W 14 -k 16 -y 3 -x 3 -F 1",
    "conv --batchsize 4 -c 6 -H 9 -W 9 -k 12 -y 1 -x 1 -F 1",
]
KEYS = [
    "fwd-fp32-NCHW-n2-c8-k16-g1-i14x14-f3x3-p0x0-s1x1-d1x1",
    "fwd-fp32-NCHW-n4-c6-k12-g1-i9x9-f1x1-p0x0-s1x1-d1x1",
]
RECORDS = [dict(n=2, c=8, k=16, input=[14, 14], filter=3), dict(n=4, c=6, k=12, input=9, filter=[1, 1])]
TEXT = "\n".join(LINES)
DASHES = "\u2010\u2011\u2012\u2013\u2014\u2015\u2212\uff0d"
FORMS = {
    **{f"flags-{ord(dash):x}": TEXT.replace("--", "-").replace("-", dash) for dash in DASHES},
    "keys-with-dashes": "\n".join(KEYS).replace("-", "\u2011"),
    "two-tables": "n,c,k,input,filter\n2,8,16,14,3\n\nc;n;k;input;filter\n6;4;12;9;1",
    "table-below-a-command": f"{LINES[0]}\nn,c,k,h,w,r,s\n4,6,12,9,9,1,1",
    "command-below-a-table": f"name,command\nfirst,{LINES[0]}\n{LINES[1]}",
    "command-below-an-object": f"{json.dumps(RECORDS[0], indent=2)}\n{LINES[1]}",
    "traceback": f"n, c, h, w = x.shape\n12:00:01,250 failed, line 3\n{TEXT}",
    "source-in-a-log": f"{TEXT}\nn, c, h, w = x.shape\n1, 2, 3",
    "quotes-and-spaces": "\n".join(f"\u201c{line}\u201d".replace(" ", "\xa0") for line in LINES),
    "prose-with-commas": f"Run of 3 May, command, output and times follow\nstep 1, 2, 3\n{TEXT}",
    "prose-with-fields": f"Logging batch, input, filter, k, c\n{TEXT}",
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT.encode("utf-16")),
    "xz": lzma.compress(TEXT.encode()),
    "array": json.dumps(RECORDS, indent=2),
    "array-from-a-chat": f"// layers\n```json\n{json.dumps(RECORDS, indent=2)}\n```\n",
    "table-with-gaps": "n,c,k,input,filter\n2,8,16,14,3\n\n,,,,\n4,6,12,9,1\n\n\n",
    "array-in-object": json.dumps({"model": "net", "layers": RECORDS}, indent=2).encode("utf-16"),
    "old-mac-line-ends": json.dumps({"layers": RECORDS}, indent=2).replace("\n", "\r"),
    "array-in-one-line": json.dumps({"model": "net", "layers": RECORDS}),
    "array-of-commands": json.dumps(LINES),
    "jq": "\n".join(json.dumps({"key": key}, indent=2) for key in KEYS),
    "nested-in-one-line": json.dumps({"net": {"blocks": [[{"conv": RECORDS[0]}], LINES[1]]}}),
    "nested-in-a-long-line": json.dumps({"about": "." * 2_000_000, "net": {"layers": RECORDS}}),
    "nested-arrays": json.dumps([[each] for each in RECORDS], indent=2),
    "pretty-printed": json.dumps({"layers": RECORDS}).replace(", ", ",\n"),
    "beside-settings": json.dumps({"batch": 1, "height": 9, "width": 9, "layers": RECORDS}, indent=2),
    "json-log": "\n".join(json.dumps({"message": line.replace("-F", "\t\u2013F")}) for line in LINES),
    "log-after-settings": json.dumps({"seed": 1}, indent=2) + f"\n{TEXT}",
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_both_layers(read, form):
    counts, workload = read(FORMS[form])
    assert (counts, workload.errors) == (dict.fromkeys(KEYS, 1), [])


def test_an_argument_may_have_a_word_processors_dashes():
    problems = read_workload([LINES[0].replace("-", "\u2013"), KEYS[1].replace("-", "\u2013")]).counts
    assert [problem.key for problem in problems] == KEYS


def test_a_small_document_takes_little_memory(read):
    tracemalloc.start()
    try:
        assert len(read(FORMS["array"])[0]) == 2
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("name", "start"), [("net.onnx.gz", b""), ("layers.json.gz", b'[{"')])
def test_the_size_limit_holds_after_decompression(read, monkeypatch, name, start):
    monkeypatch.setattr("tuner.workloads.sources.MAX_WHOLE_FILE_SIZE", 10_000)
    with pytest.raises(LimitError, match="larger than 10,000"):
        read(gzip.compress(start + b"a" * 10_001), name)


def test_json_lines_below_a_broken_first_one_are_read(read):
    counts, workload = read("\n".join([json.dumps(RECORDS[0])[:-9], *map(json.dumps, RECORDS)]))
    assert (list(counts), "not valid JSON" in workload.errors[0]) == (KEYS, True)


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("layers.txt", TEXT)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (zipped(), "unpack it"),
        (lzma.compress(TEXT.encode(), lzma.FORMAT_ALONE), "unpack it"),
        (gzip.compress(FORMS["gzip"]), "unpack it"),
        (TEXT.replace("-", "\u2013").encode("cp1252"), "save it as UTF-8"),
        (FORMS["gzip"][:-12], "damaged"),
        (FORMS["array"][:-3], "not valid JSON"),
        (json.dumps([{**RECORDS[0], "n": "many"}], indent=2), "n must be a whole number"),
        (f"{TEXT}\n{json.dumps(RECORDS[0], indent=2)}", "one object a line"),
        (f"{TEXT}\nINFO {RECORDS[0]}", "in:3: JSON among other lines"),
        (f"command,dtype\n{LINES[0]} -F 0,fp16", "disagree"),
        ("n,c,k,input,filter,stride,transposed,output\n2,4,8,9,3,2,yes,20", "give (19, 19)"),
    ],
    ids=itertools.count(),
)
def test_what_cannot_be_read_is_named(read, content, words):
    assert words in read(content)[1].errors[0]
