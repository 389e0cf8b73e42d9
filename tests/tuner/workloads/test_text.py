import pytest
from hypothesis import given
from hypothesis import strategies as st

from tuner.workloads import LimitError, read_workload

HEAD, TAIL = "MIOpenDriver conv -n 8 -c 16 -H 14", "-W 14 -k 32 -y 3 -x 3 -F 1"
LINE = f"{HEAD} {TAIL}"
KEY = "fwd-fp32-NCHW-n8-c16-k32-g1-i14x14-f3x3-p0x0-s1x1-d1x1"
FIND_DB = "32-7-7-3x3-16-14-14-8-1x1-2x2-1x1-0-NCHW-FP16-B=Solver_A<3-5>:0.1,0,Algorithm;fft:0.0,0,Algorithm"
LOG = f"""\
Loading, café 50%|###| - step -1 2026-01-02-03
{{"level": "info", "command": "train.py", "key": 3}}
MIOpen(HIP): Command [LogCmdConvolution] ./bin/{LINE} -t 1
MIOpen(HIP): Command [Pooling_logging_cmd] ./bin/MIOpenDriver pool -n 8 -c 16 -H 14 -W 14
$ MIOPEN_LOG_LEVEL=6 \\
> {HEAD} \\
> {TAIL}
Saved to C:\\runs\\
{KEY}
# {LINE} \\
\x1b[32m{LINE}\x1b[0m
"""


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        LOG.rstrip(),
        LOG.replace("\n", "\r\n").encode("utf-8-sig"),
        LOG.replace("\n", "\r"),
        LOG.replace("\n", " \t\n\n"),
        LOG.replace(" -", "\t-"),
        LOG.replace(" -", "\u00a0-"),
        LOG.replace(" \\\n", " ^\n"),
        LOG.encode("utf-16"),
    ],
    ids=range(9),
)
def test_a_log_reads_the_same_however_it_is_saved(read, content):
    counts, workload = read(content)
    assert (counts, workload.errors) == ({KEY: 4}, [])
    assert workload.skipped == {"pool": 1, "commented out": 1}


@pytest.mark.parametrize(
    "content",
    [
        f"{LINE} && ./bin/{LINE}",
        f"{LINE[13:]}; {LINE[13:]}",
        f"\x1b(B{LINE[13:]}\x1b(B\x1b[m\n{LINE.replace('-', chr(0xAD))}",
        f"{LINE}\n$ ls -l\n[12:00] pool -n 8 -c 16 -H 14 -W 14 -M 0 -A 1\nn 1, c 2, k 3, x 4\n{LINE}",
        f"{LINE} \\\n\n./bin/{LINE} \\",
        f"./bin/MIOpenDriver \\\n {LINE[13:]}\nMIOpenDriver conv \\\n {LINE[18:]}",
        f"\ufeff{KEY}\n\ufeff{KEY}",
        f"{KEY}, {KEY}",
        f'{{"key": "{KEY}", "solver": "direct"}}\n{{"message": "{LINE}"}}',
        f'[{{"command": "{LINE}", "count": 2}}]',
        f"MIOpenDriver pool -n 8\n -c 16 -H 14 -W 14\n{LINE}\n -t 1\n{LINE}",
    ],
)
def test_other_forms(read, content):
    counts, workload = read(content)
    assert (counts, workload.errors) == ({KEY: 2}, [])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (f"{LINE} -g 5", "groups (5) must divide"),
        ("MIOpenDriver conv ", "no shape flag"),
        (f"{HEAD}\n{TAIL}", "goes on in the next line"),
        (f"{HEAD} -W\n{TAIL[3:]}", "goes on in the next line"),
        (f" 8 -c 16 -H 14 {TAIL}", "no command before them"),
        (f"[12:00:01] {HEAD}\n[12:00:01] {TAIL}", "goes on in the next line"),
        (LINE.replace("conv", "$TYPE"), "a layer's flags"),
        (str(LINE.split()), "a layer's flags"),
        *((LINE[13:].replace("-", dash), "a layer's flags") for dash in ("\u2500", "?", "\\-", "- ", "â€“")),
        (LINE.replace(" ", "&nbsp;"), "a layer's flags"),
        ("test_conv2d $TYPE --input 8 16 14 14 --weights 32 16 1 1", "a layer's flags"),
        (KEY.replace("fwd", "forward"), "looks like a key"),
        (KEY.replace("-", "_"), "looks like a key"),
        (KEY[:-5], "not a problem key"),
        (KEY.lower(), "not a problem key"),
        (f'{{"key": "{KEY}", "cou', "not valid JSON"),
        (f'{{"key": "{KEY}", "n": 4}}', "disagree"),
        (f'  "key": "{KEY}",', "one object a line"),
        (FIND_DB.replace("32-7-7", "32-9-7"), "output size"),
        (FIND_DB.replace("FP16", "FP64"), "FP64"),
        (FIND_DB.replace("-B=", "-B_ciFP8="), "not supported"),
        ("4-1-1-7x7-4-1-1-2-0x0-1x1-1x1-0-NCHW-FP32-F=A:1,0,B", "larger than the padded input"),
        ("4-6-6-2-1x1x1-4-6-6-2-1-0x0x0-1x1x1-1x1x1-0-NCHW-FP32-F=A:1,0,B", "layout"),
    ],
)
def test_a_bad_line_is_reported_and_the_others_are_read(read, content, words):
    counts, workload = read(f"{LINE}\n{content}\n{LINE}\n")
    assert counts == {KEY: 2}
    (error,) = workload.errors
    assert error.startswith("in:2: ")
    assert words in error


@pytest.mark.parametrize(
    ("line", "key"),
    [
        (FIND_DB, "bwd-data-fp16-NCHW-n8-c16-k32-g1-i14x14-f3x3-p1x1-s2x2-d1x1"),
        (
            "16-14-12-3x1-32-10-12-8-0x0-1x1-2x1-0-NHWC-NHWC-NHWC-INT8INT8INT32-F_g4_new=Algo:S,1,0,a,b",
            "fwd-int8-NHWC-n8-c16-k32-g4-i14x12-f3x1-p0x0-s1x1-d2x1",
        ),
        (
            "6-2-3-4-1x2x3-5-2-4-6-7-0x0x0-1x1x1-1x1x1-0-NCDHW-BF16-W=A:1,0,B",
            "bwd-weights-bf16-NCDHW-n7-c5-k6-g1-i2x4x6-f1x2x3-p0x0x0-s1x1x1-d1x1x1",
        ),
        (
            "8-15-15-7x7-3-30-30-2-2x2-2x2-1x1-0-NCHW-FP32-B=A:1,0,B",
            "bwd-data-fp32-NCHW-n2-c3-k8-g1-i30x30-f7x7-p2x2-s2x2-d1x1-o15x15",
        ),
    ],
)
def test_find_db_records(read, line, key):
    assert read(line)[0] == {key: 1}


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"{LINE} --out_layout NHWC", "layouts differ"),
        (HEAD, "defaults"),
        (f"{LINE} --in_d 8", "--spatial_dim 3"),
        (f"{LINE} -m trans -g 2", "one group's"),
    ],
)
def test_a_remark_is_made_once(read, line, words):
    ((note, place),) = read(f"{LINE}\n{line}\n{line} -n 2\n")[1].notes.items()
    assert place == "in:2"
    assert words in note


@pytest.mark.parametrize(
    "content", ["x" * 1_000_001, f"{HEAD} \\\n" + f"{'-t 1 ' * 9999}\\\n" * 21], ids=[1, 2]
)
def test_a_line_past_the_limit_is_refused(read, content):
    with pytest.raises(LimitError, match="in:2: the line is longer than 1,000,000"):
        read(f"{LINE}\n{content}")


def test_too_many_problems_are_refused(read, monkeypatch):
    monkeypatch.setattr("tuner.workloads.workload.MAX_PROBLEMS", 2)
    with pytest.raises(LimitError, match="in:3: there are more than 2"):
        read("".join(f"{LINE} -n {n}\n" for n in range(1, 9)))


WORDS = (
    f"""{LINE} {KEY} {FIND_DB} test_conv2d --input --weights --pmode same -m trans -z -u -_ 0 -1 2 3"""
    """ \\ " ' ` # > { } [ ] : , "n": "key": n,c,k,input,filter 1,1,1,1,1"""
).split()


@given(st.lists(st.sampled_from([*WORDS, LINE, "\n", "\n"]), max_size=25))
def test_no_text_crashes_the_reader(words):
    workload = read_workload([f"{{\n{' '.join(words)}"])
    assert workload.counts or workload.errors
    assert all(error.startswith(("<argument>:", "{")) for error in workload.errors)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("end", ["\n", " \n"], ids=["one length", "the other"])
@pytest.mark.parametrize("added", [LINE, KEY, FIND_DB, "4, 6, 12, 9, 1", f'{{"key": "{KEY}"}}'], ids=range(5))
def test_layers_in_utf_8_that_were_added_to_utf_16_are_reported(read, added, end, encoding):
    _, workload = read(f"\ufeff{LINE}\n".encode(encoding) + (added + end).encode())
    assert len(workload.errors) == 1 and "UTF-8" in workload.errors[0] and "UTF-16" in workload.errors[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_other_scripts_are_not_taken_for_added_utf_8(read, encoding):
    prose = "がくしゅうをはじめます。ぼくはへやへいく 开始训练第一轮 학습 시작 1, 2, 3, 4, 5 ━━━"
    counts, workload = read(f"{prose}\n{LINE}\n".encode(encoding))
    assert (counts, workload.errors) == ({KEY: 1}, [])
