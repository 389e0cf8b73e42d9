import pytest

TABLE = """\
name,n,c,k,h,w,kernel_size,stride,padding,dtype,layout,direction,count
stem,64,3,64,224,200,7,2,3,fp16,NHWC,fwd,1
"wide, late",8,1024,128,17,17,1x7,,0x3,bf16,NCHW,bwd-weights,3
"""
COUNTS = {
    "fwd-fp16-NHWC-n64-c3-k64-g1-i224x200-f7x7-p3x3-s2x2-d1x1": 1,
    "bwd-weights-bf16-NCHW-n8-c1024-k128-g1-i17x17-f1x7-p0x3-s1x1-d1x1": 3,
}
SMALL = "fwd-fp32-NCHW-n2-c4-k8-g1-i9x9-f3x3-p0x0-s1x1-d1x1"


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", "\t").encode("utf-16"),
        "sep=;\n" + TABLE.replace(",", ";").replace(";64;", ";64,0;"),
        "Layers of the model,,\n,,\n" + TABLE.replace("\n", ",,\n,,,\n"),
        TABLE.replace(",", " , ").replace("name , n , c , k", "Layer , Batch size , In channels , C_out"),
        TABLE.replace("1024", '"1,024"').replace("1x7", '"(1, 7)"').replace("224", "2.24E+02"),
        TABLE.replace("fp16", "torch.float16")
        .replace("NHWC", "channels_last")
        .replace("bwd-weights", "WGRAD"),
        TABLE.replace("stem", '"MIOpenDriver conv -n 1\nagain"') + TABLE.splitlines()[0] + "\n# the end\n",
        TABLE.replace(",", "|").replace("count\n", "count\n---|---|:--:\n"),
        TABLE.replace("stem,64,3,64,224,200,7,2,3,", "#1,64.0,3.0,64.0,224.0,200.0,7x7,2x2,3x3,"),
        f"```csv\n{TABLE}```\n",
    ],
    ids=range(12),
)
def test_a_table_reads_the_same_however_it_is_saved(read, content):
    counts, workload = read(content)
    assert (counts, workload.errors, workload.notes) == (COUNTS, [], {})


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ("N,C,K,H,W,R,S\n2,4,8,9,9,3,3", SMALL),
        ("n,c,k,in_d,in_h,in_w,fil_d,fil_h,fil_w,conv_stride_d\n2,4,8,1,9,9,1,3,3,0", SMALL),
        (f"key,count\n{SMALL},1", SMALL),
        (f"key,n,h,w\n{SMALL},2,9,9", SMALL),
        ("layer,command\na,conv -n 2 -c 4 -k 8 -H 9 -W 9 -F 1", SMALL),
        ("n,c,k,input,filter,bias,activation,tf32\n2,4,8,9,3,TRUE,ReLU,0", f"{SMALL}-bias-relu"),
        ("n,c,k,input,filter,pad\n2,4,8,[9],3,1", "fwd-fp32-NCHW-n2-c4-k8-g1-i1x9-f1x3-p0x1-s1x1-d1x1"),
        (
            "n,c,k,depth,height,width,filter,stride_h\n2,4,8,5,7,9,3,2",
            "fwd-fp32-NCDHW-n2-c4-k8-g1-i5x7x9-f3x3x3-p0x0x0-s1x2x1-d1x1x1",
        ),
        (
            "n,c,k,input,filter,stride,output_padding,transposed\n2,4,8,9,3,2,1,yes",
            "bwd-data-fp32-NCHW-n2-c8-k4-g1-i20x20-f3x3-p0x0-s2x2-d1x1",
        ),
    ],
)
def test_columns(read, content, key):
    assert read(content)[0] == {key: 1}


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ("2,,8,9,3,1", "c is missing"),
        ("2,4,8,,3,1", "input is missing"),
        ("2.5,4,8,9,3,1", "n must be a whole number"),
        ('"1,000",4,8,9,3,1', "n must be a whole number"),
        ("#REF!,4,8,9,3,1", "n must be a whole number"),
        ('2,4,8,"1,280",1,1', "one number or two"),
        ("2,4,8,9x9x9,3x3,1", "filter must have 3 entries"),
        ("2,4,8,9,3,0", "count"),
        ("2,4,8,9,9,3,1", "7 cells"),
        ("2,4,8,9,3", "5 cells"),
        ('2,4,8,"9"9,3,1', "expected after"),
    ],
)
def test_a_bad_row_is_reported_and_the_others_are_read(read, row, words):
    counts, workload = read(f"n,c,k,input,filter,count\n2,4,8,9,3,1\n{row}\n2,4,8,9,3,5\n")
    assert counts == {SMALL: 6}
    (error,) = workload.errors
    assert error.startswith("in:3: ")
    assert words in error


@pytest.mark.parametrize(
    ("column", "words"),
    [("p", "'p' is ambiguous"), ("S", "'S' is ambiguous"), ("out_channels", "'k' and 'out_channels'")],
)
def test_an_ambiguous_header_is_refused(read, column, words):
    counts, workload = read(f"n,c,k,input,filter,{column}\n2,4,8,9,3,1\n")
    assert not counts
    assert words in workload.errors[0]


def test_a_bad_first_key_is_reported(read):
    counts, workload = read(f"key,count\nstem,2\n{SMALL},3\n")
    assert (counts, workload.errors[0][:6]) == ({SMALL: 3}, "in:2: ")


def test_unused_columns_are_named(read):
    assert read("n,c,k,input,filter,stirde\n2,4,8,9,3,2\n")[1].notes == {"columns not used: 'stirde'": "in:2"}


def test_unused_fields_of_json_are_named(read):
    record = '{"name": "stem", "n": 2, "c": 4, "k": 8, "input": 9, "filter": 3, "stirde": 2}'
    assert read(record)[1].notes == {"fields not used: 'stirde'": "in:1"}


def test_a_second_table_is_not_read_under_the_first_ones_header(read):
    counts, workload = read("n,c,k,input,filter\n2,4,8,9,3\n\nc,n,k,input,filter,p\n4,2,8,9,3\n")
    assert counts == {SMALL: 1}
    assert workload.errors[0].startswith("in:4: the column 'p'")


def test_a_row_that_is_commented_out_is_counted(read):
    assert read(TABLE.replace("stem", "# 1") + "# the end\n")[1].skipped == {"commented out": 1}


def test_a_command_in_a_table_keeps_its_notes_and_the_direction_beside_it(read):
    counts, workload = read("command,direction\nconv -n 2 -c 4 -k 8 -H 9 -W 9,fwd\n")
    assert counts == {SMALL: 1}
    assert "defaults" in "".join(workload.notes)
