import pytest

from solvers.commands import only_command
from tuner.workloads.workload import read_command

SHAPE = "-n 8 -c 16 -H 14 -W 12 -k 32 -y 3 -x 1"
LINE = f"convfp16 {SHAPE} -p 1 -u 2 -F 2"
KEY = "bwd-data-fp16-NCHW-n8-c16-k32-g1-i14x12-f3x1-p1x0-s2x1-d1x1"
TEST = "test_conv2d --input 8 16 14 12 --weights 32 16 3 1"
FORWARD_ONLY = "--disable-backward-data --disable-backward-weights"


def parse_command(text):
    return read_command(only_command(text)).problems


def keys(text):
    return [problem.key for problem in parse_command(text)]


@pytest.mark.parametrize(
    "text",
    [
        LINE,
        f"./bin/MIOpenDriver {LINE} -t 1 -V 0 -S -1 -i 5 -b 1 -& 2",
        f'"C:\\Program Files\\MIOpenDriver.exe" {LINE} -t',
        f"12 MIOpen(HIP)  3.5: Command [LogCmdFindConvolution] MIOpenDriver {LINE}.",
        f"This one (it's slow): `MIOpenDriver {LINE}`, please look",
        f'{{"message": "MIOpenDriver {LINE}\\n"}}',
        f"$DRIVER {LINE} 2>&1 | tee log",
        f"MIOpenDriver {LINE} > log; echo done",
        f"gfx942\t304\t{LINE} -f GNC01 -I NGC01 -O NGC01\tv2:32,256,2\t1.5",
        f"MIOpenDriver {LINE} # -n 1 is fine",
        f"MIOpenDriver {LINE} -# 0 '-!' 7 -\\# 4 --spatial_dim 2",
        f"MIOpenDriver convfp16 -n 1 -F 1 \\\n\t{SHAPE} -p 1 -t -u 2 -F 2 -g 0",
        f"miopenConvolutionBackwardData: ./bin/MIOpenDriver convfp16 {SHAPE} -p 1 -u 2",
        f"miopenConvolutionForward: ./bin/MIOpenDriver {LINE}",
        "convfp16 --batchsize 8 --in_channels 16 --in_h 14 --in_w 12 --out_channels 32 --fil_h 3 --fil_w 1"
        " --pad_h 1 --conv_stride_h 2 --forw 2 --mode conv --pad_mode default --out_layout NHWC",
        f"{TEST} --half --pads_strides_dilations 1 0 2 1 1 1 --disable-forward --disable-backward-weights",
        "--half --input 8, 16, 14, 12 --weights 32, 16, 3, 1 --filter_dims 5 5 -v -t 80 -n 4"
        " --pads_strides_dilations 1 0 2 1 1 1 --disable-forward --disable-backward-weights",
        "test_immed_conv2d --half --batch_size 8 --input_channels 16 --output_channels 32 --filter_dims 3 1"
        " --spatial_dim_elements 14 12 --pads_strides_dilations 1 0 2 1 1 1"
        " --disable-forward --disable-backward-weights",
    ],
)
def test_spellings_of_one_problem(text):
    assert keys(text) == [KEY]


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("conv -k 32 -F 1", "fwd-fp32-NCHW-n100-c3-k32-g1-i32x32-f3x3-p0x0-s1x1-d1x1"),
        (f"conv {SHAPE} -F 1 -M 0 -I NHWC", "fwd-fp32-NHWC-n8-c16-k32-g1-i14x12-f3x1-p0x0-s1x1-d1x1-tf32"),
        (
            f"convfp8_fp8 {SHAPE} -f GN01C -I N01GC",
            "fwd-fp8-NHWC-n8-c16-k32-g1-i14x12-f3x1-p0x0-s1x1-d1x1-outfp32",
        ),
        (f"convint8 {SHAPE} -p 4 -z valid", "fwd-int8-NCHW-n8-c16-k32-g1-i14x12-f3x1-p0x0-s1x1-d1x1"),
        (f"conv {SHAPE} -x 5 -u 2 -z same -F 1", "fwd-fp32-NCHW-n8-c16-k32-g1-i14x12-f3x5-p0x2-s2x1-d1x1"),
        (f"conv {SHAPE} -l 2 -z same -F 1", "fwd-fp32-NCHW-n8-c16-k32-g1-i14x12-f3x1-p0x0-s1x1-d2x1"),
        (
            f"convbfp16 {SHAPE} -_ 3 -! 9 -@ 2 -$ 1 -# 3 -^ 4 -g 4 -F 4 --in_layout ndhwc",
            "bwd-weights-bf16-NDHWC-n8-c16-k32-g4-i9x14x12-f2x3x1-p1x0x0-s3x1x1-d4x1x1",
        ),
        (
            f"conv {SHAPE} -m trans -u 2 -p 1 -Y 1 -g 2 -F 1",
            "bwd-data-fp32-NCHW-n8-c32-k16-g2-i28x12-f3x1-p1x0-s2x1-d1x1",
        ),
        (f"conv {SHAPE} -m trans -F 2", "fwd-fp32-NCHW-n8-c32-k16-g1-i16x12-f3x1-p0x0-s1x1-d1x1"),
        (
            f"{TEST} --pmode same --pads_strides_dilations 0 0 2 1 1 1 --deterministic 1 {FORWARD_ONLY}",
            "fwd-fp32-NCHW-n8-c16-k32-g1-i14x12-f3x1-p0x0-s2x1-d1x1-o7x12-deterministic",
        ),
        (
            "test_conv3d --bfloat16 --cmode trans --group-count 2 --input 1 4 5 6 7 --weights 4 3 1 2 3"
            f" --pads_strides_dilations 0 0 1 1 1 2 1 1 1 --trans_output_pads 0 0 1 {FORWARD_ONLY}",
            "bwd-data-bf16-NCDHW-n1-c6-k4-g2-i5x7x14-f1x2x3-p0x0x1-s1x1x2-d1x1x1",
        ),
    ],
)
def test_flags(text, key):
    assert keys(text) == [key]


@pytest.mark.parametrize(
    ("text", "directions"),
    [
        (f"conv {SHAPE}", ["fwd", "bwd-data", "bwd-weights"]),
        (f"conv {SHAPE} -F 5", ["fwd", "bwd-weights"]),
        (f"miopenFindConvolutionBackwardWeightsAlgorithm: MIOpenDriver conv {SHAPE}", ["bwd-weights"]),
        (TEST, ["fwd", "bwd-data", "bwd-weights"]),
        (f"{TEST} --int8", ["fwd"]),
    ],
)
def test_directions(text, directions):
    assert [problem.direction for problem in parse_command(text)] == directions


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("MIOpenDriver conv", "no shape flag"),
        ("conv -F 1 -t 1", "no shape flag"),
        (f"MIOpenDriver convbf16 {SHAPE}", "convbfp16"),
        (f"convbfp8 {SHAPE}", "convbfp8"),
        (f"MIOpenDriver {SHAPE}", "first word"),
        (f"MIOpenDriver pool {SHAPE}", "not a problem key or one convolution or bnorm command"),
        (f"{LINE} -h 14", "unknown flag '-h'"),
        (f"{LINE} --in_h=7", "unknown flag"),
        (f"{LINE} is slow", "stray word 'is'"),
        (f"{LINE} -n", "-n has no value"),
        (f"{LINE} -n -c 4", "-n has no value"),
        (f"{LINE} -n $BATCH", "-n needs an integer"),
        (f"{LINE} -n 1.5", "-n needs an integer"),
        (f"{LINE} -n {'9' * 5000}", "at most 12 digits"),
        (f"{LINE} -p -1", "pad must be between"),
        (f"{LINE} -u 0 -z same", "stride must be between"),
        (f"{LINE} -F 8", "-F 8 is not supported"),
        (f"{LINE} -_ 4", "only 2, 3"),
        (f"{LINE} -I CHWN", "layout"),
        (f"{LINE} -I NDHWC", "needs --spatial_dim 3"),
        (f"{LINE} -Z 1 -L 4", "not supported"),
        (f"{LINE} -U fp8", "not supported"),
        (f"{LINE} -m deconv", "mode"),
        (f"{LINE} -z full", "pad mode"),
        (f"{LINE} -m trans -Y 2", "output padding"),
        (f"{LINE} -m trans -p 50", "transposed output"),
        (f"convint8 {SHAPE} -F 2", "forward only"),
        ("test_conv2d --half", "no --input"),
        (f"{TEST} --double", "type"),
        (f"{TEST} --group-count 2", "--weights takes 32 channels"),
        (f"{TEST} --group_count 2", "unknown flag"),
        (f"{TEST} --half 1", "stray word"),
        (f"{TEST} --pads_strides_dilations 1 1", "needs 6 numbers"),
        (f"{TEST} --disable-forward {FORWARD_ONLY}", "disabled"),
    ],
    ids=lambda value: value[-40:],
)
def test_doubt_is_an_error_that_names_its_cause(text, words):
    with pytest.raises(ValueError, match=words):
        parse_command(text)
