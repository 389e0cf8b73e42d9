import io
import re

import ml_dtypes
import numpy as np
import pytest

from solvers.reference import convolve
from tuner.workloads import read_workload

onnx = pytest.importorskip("onnx")
helper, TYPES = onnx.helper, onnx.TensorProto


def model(nodes, x_shape, element_type=TYPES.FLOAT, **weights):
    graph = helper.make_graph(
        nodes,
        "layers",
        [helper.make_tensor_value_info("x", element_type, x_shape)],
        [helper.make_empty_tensor_value_info("y")],
        [onnx.numpy_helper.from_array(array, name) for name, array in weights.items()],
    )
    return helper.make_model(graph)


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def network(batch):
    nodes = [
        helper.make_node("Conv", ["x", "w", "b"], ["a"], pads=[1, 1, 1, 1]),
        helper.make_node("Conv", ["a", "w", "b"], ["c"], pads=[1, 1, 1, 1]),
        helper.make_node("MaxPool", ["c"], ["d"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Conv", ["d", "depthwise", ""], ["y"], group=4),
    ]
    weights = {"w": ones(4, 4, 3, 3), "b": ones(4), "depthwise": ones(4, 1, 3, 3)}
    return model(nodes, [batch, 4, 16, 16], **weights).SerializeToString()


@pytest.mark.parametrize(("declared", "batch"), [(5, None), (5, 9), ("N", 5), (None, 5), (-1, 5)])
def test_shapes_are_followed_through_a_network(read, declared, batch):
    counts, workload = read(network(declared), "net.onnx", batch=batch)
    assert counts == {
        "fwd-fp32-NCHW-n5-c4-k4-g1-i16x16-f3x3-p1x1-s1x1-d1x1-bias": 2,
        "fwd-fp32-NCHW-n5-c4-k4-g4-i8x8-f3x3-p0x0-s1x1-d1x1": 1,
    }
    assert bool(workload.notes) == (batch == 9)


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    "attributes",
    [
        {"pads": [0, 2, 1, 0], "strides": [2, 1]},
        {"pads": [1, 1, 1, 1], "dilations": [2, 1]},
        {"auto_pad": "SAME_UPPER", "strides": [2, 2]},
        {"auto_pad": "SAME_LOWER", "strides": [2, 2]},
        {"auto_pad": "VALID", "strides": [1, 3]},
    ],
    ids=str,
)
def test_the_problem_computes_what_onnx_does(read, operator, attributes):
    from onnx.reference import ReferenceEvaluator

    random = np.random.default_rng(0)
    x, w = (random.integers(-4, 5, shape).astype(np.float32) for shape in ((1, 2, 8, 7), (2, 2, 3, 4)))
    layer = model([helper.make_node(operator, ["x", "w"], ["y"], **attributes)], x.shape, w=w)
    (problem,) = read(layer.SerializeToString(), "layer.onnx")[1].problems
    result = convolve(problem, {"x" if operator == "Conv" else "y": x[:, :, None], "w": w[:, :, None]})
    np.testing.assert_array_equal(result[:, :, 0], ReferenceEvaluator(layer).run(None, {"x": x})[0])


@pytest.mark.parametrize(
    ("operator", "x_shape", "element_type", "w", "attributes", "key"),
    [
        (
            "ConvTranspose", [1, 4, 5], TYPES.FLOAT16, ones(4, 3, 3, dtype=np.float16),
            {"group": 2, "strides": [2], "pads": [1, 1], "output_padding": [1]},
            "bwd-data-fp16-NCHW-n1-c6-k4-g2-i1x10-f1x3-p0x1-s1x2-d1x1",
        ),
        (
            "ConvTranspose", [1, 4, 5], TYPES.FLOAT, ones(4, 3, 4), {"strides": [2], "output_shape": [10]},
            "bwd-data-fp32-NCHW-n1-c3-k4-g1-i1x10-f1x4-p0x1-s1x2-d1x1",
        ),
        (
            "ConvInteger", [1, 4, 3, 5, 5], TYPES.UINT8, ones(8, 4, 1, 1, 1, dtype=np.int8), {},
            "fwd-int8-NCDHW-n1-c4-k8-g1-i3x5x5-f1x1x1-p0x0x0-s1x1x1-d1x1x1",
        ),
    ],
)  # fmt: skip
def test_operators(read, operator, x_shape, element_type, w, attributes, key):
    layer = model([helper.make_node(operator, ["x", "w"], ["y"], **attributes)], x_shape, element_type, w=w)
    assert read(layer.SerializeToString(), "layer.onnx")[0] == {key: 1}


def test_weights_kept_in_another_file_are_not_needed(read, tmp_path):
    path = tmp_path / "saved.onnx"
    onnx.save(
        onnx.load_from_string(network(1)), path, save_as_external_data=True, location="w", size_threshold=0
    )
    (tmp_path / "w").unlink()
    assert sum(read(path.read_bytes(), "net.onnx")[0].values()) == 3


def one_node(x_shape=(1, 4, 8, 8), operator="Conv", **attributes):
    node = helper.make_node(operator, ["x", "w"], ["y"], name="first", **attributes)
    return model([node], x_shape, w=ones(4, 4, 3, 3)).SerializeToString()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (network("N"), "--batch"),
        (network(1)[:-40], "not a readable ONNX model"),
        (b"", "no convolutions"),
        (one_node([1, 4, "height", 8]), "size of 'x', an input: give it with --shape x=1x4xNx8"),
        (one_node([1, 5, 8, 8]), "do not fit"),
        (one_node([1, 4, 2, 2]), "larger than the padded input"),
        (one_node(strides=[0, 1]), "strides"),
        (one_node(auto_pad="FULL"), "auto_pad"),
        (one_node(operator="DeformConv"), "DeformConv is not supported"),
        (one_node(operator="deform_conv2d"), "deform_conv2d is not supported"),
        (
            model([helper.make_node("ATen", ["x"], ["y"], operator="_convolution")], [1]).SerializeToString(),
            "ATen._convolution",
        ),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (b"PK\x03\x04", "not a readable ONNX model"),
        (one_node().replace(b"Conv", b"Con\xff"), "damaged"),
    ],
    ids=range(14),
)
def test_what_cannot_be_read_is_named(read, content, words):
    counts, workload = read(content, "bad.onnx")
    assert not counts
    assert words in workload.errors[0]


def test_shape_gives_an_open_input_its_sizes(convtune, tmp_path):
    (path := tmp_path / "net.onnx").write_bytes(one_node(["n", 4, "height", -1]))
    (row,) = convtune("problems", path, "--shape", "x=2x4x9x7", "--json").rows
    assert row["key"] == "fwd-fp32-NCHW-n2-c4-k4-g1-i9x7-f3x3-p0x0-s1x1-d1x1"
    for wrong, words in (
        ("x=2x5x9x7", "but the model has"),
        ("x=2x4x9", "but the model has"),
        ("y=1", "'x'"),
    ):
        outcome = convtune("problems", path, "--shape", wrong)
        assert (outcome.status, words in outcome.err) == (2, True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("open_axes", [{}, {0: "n", 2: "h", 3: "w"}], ids=["fixed", "open"])
def test_sizes_that_an_export_computes_are_followed(read, open_axes):
    torch = pytest.importorskip("torch")

    class Winding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Conv2d(c, 8, 1, bias=False) for c in (3, 4, 8, 6))

        def forward(self, x):
            x = self.layers[0](torch.nn.functional.pad(x, (0, 1, 0, 3)))
            x = self.layers[1](x.chunk(2, dim=1)[1][:, :, : x.shape[2] // 2])
            x = self.layers[2](torch.nn.functional.interpolate(x, scale_factor=2))
            return self.layers[3](x[:, :1].expand(-1, 6, -1, -1).flatten(2).reshape(-1, 6, 2, x.shape[3]))

    file, x = io.BytesIO(), torch.zeros(1, 3, 7, 4)
    torch.onnx.export(Winding(), (x,), file, input_names=["x"], dynamic_axes={"x": open_axes}, dynamo=False)
    workload = read(file.getvalue(), "net.onnx", shapes={"x": x.shape})[1]
    found = {(each.n, each.c, *each.input[1:]) for each in workload.problems}
    assert (found, workload.errors) == ({(1, 3, 10, 5), (1, 4, 5, 5), (1, 8, 10, 10), (5, 6, 2, 10)}, [])


def node(operator, inputs, output, **attributes):
    return helper.make_node(operator, inputs.split(), output.split(), **attributes)


def tails(read, nodes, element_type=TYPES.FLOAT, x_shape=(1, 4, 8, 8), **weights):
    """The type and the suffixes of each problem, in the model's order."""
    weights = {"s": np.array(0.1, np.float32), "z": np.array(0, np.int8), "w": ones(4, 4, 1, 1), **weights}
    layers = model(nodes, x_shape, element_type, **weights)
    layers.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    counts, workload = read(layers.SerializeToString(), "net.onnx")
    assert not workload.errors
    return [re.sub(r"-NCHW.*-g1|-f1x1.*-d1x1", "", key) for key in counts], " ".join(workload.notes)


def rounded(name):
    return [
        node("QuantizeLinear", f"{name} s z", f"{name}8"),
        node("DequantizeLinear", f"{name}8 s z", f"{name}q"),
    ]


@pytest.mark.parametrize(
    ("after", "zero", "expected"),
    [
        ([], np.int8, "fwd-int8-i8x8-scale-outfp32"),
        (rounded("a"), np.uint8, "fwd-int8-i8x8-scale-outint8"),
        ([node("Relu", "a", "r"), *rounded("r")], np.int8, "fwd-int8-i8x8-scale-relu-outint8"),
        ([node("Add", "a a", "r"), *rounded("r")], np.int8, "fwd-int8-i8x8-scale-outfp32"),
        (rounded("a"), ml_dtypes.float8_e4m3fn, "fwd-fp8-i8x8-scale-outfp8"),
        (rounded("a"), np.int16, "fwd-fp32-i8x8"),
    ],
)
def test_a_qdq_layer_is_the_8_bit_problem_that_it_stands_for(read, after, zero, expected):
    nodes = [*rounded("x"), *rounded("w"), node("Conv", "xq wq", "a"), *after]
    (found,), notes = tails(read, nodes, z=np.array(0, zero))
    assert found == expected
    assert ("floating point" in notes) == (zero is np.int16)


def test_a_qdq_layer_is_seen_through_casts_and_transposes(read):
    between = [node("Transpose", "xq", "xt", perm=[0, 1, 3, 2]), node("Cast", "wq", "wt", to=TYPES.FLOAT)]
    nodes = [*rounded("x"), *rounded("w"), *between, node("Conv", "xt wt", "y")]
    assert tails(read, nodes)[0] == ["fwd-int8-i8x8-scale-outfp32"]


def test_onnx_runtimes_quantised_operators_pass_their_sizes_on(read):
    def layer(x, y):
        return node("QLinearConv", f"{x} s z w s z s z", y)

    nodes = [
        layer("x", "a"),
        node("QLinearAdd", "a s z x s z s z", "b", domain="com.microsoft"),
        node("QLinearConcat", "s z b s z b s z", "c", domain="com.microsoft", axis=2),
        layer("c", "d"),
        node("QLinearGlobalAveragePool", "d s z s z", "e", domain="com.microsoft", channels_last=0),
        layer("e", "y"),
    ]
    found, _ = tails(read, nodes, TYPES.INT8, w=ones(4, 4, 1, 1, dtype=np.int8))
    assert found == [f"fwd-int8-i{size}-scale-outint8" for size in ("8x8", "16x8", "1x1")]


def body(nodes, inputs, outputs):
    ends = (list(map(helper.make_empty_tensor_value_info, names.split())) for names in (inputs, outputs))
    return helper.make_graph(nodes, "body", *ends)


def halved(source, result):
    return node("MaxPool", source, result, kernel_shape=[2, 2], strides=[2, 2])


@pytest.mark.parametrize(
    ("control", "sizes"),
    [
        (
            node(
                "If", "yes", "a",
                then_branch=body([halved("x", "t")], "", "t"),
                else_branch=body([node("Conv", "x w", "e")], "", "e"),
            ),
            ["4x4"],
        ),
        (
            node(
                "If", "unknown", "a",
                then_branch=body([halved("x", "t")], "", "t"),
                else_branch=body([node("Conv", "x w", "c"), halved("c", "e")], "", "e"),
            ),
            ["8x8", "4x4"],
        ),
        (node("Loop", "three yes x", "a", body=body([node("Conv", "v w", "c")], "i go v", "go c")), ["8x8"]),
    ],
    ids=["constant-if", "if", "loop"],
)  # fmt: skip
def test_sizes_pass_into_and_out_of_subgraphs(read, control, sizes):
    found, _ = tails(read, [control, node("Conv", "a w", "y")], yes=np.array(True), three=np.array(3))
    assert found == [f"fwd-fp32-i{size}" for size in sizes]


@pytest.mark.parametrize(
    ("first", "advice"),
    [
        (node("Mystery", "x", "a", domain="own"), "a=SIZES"),
        (node("Compress", "x keep", "a", axis=2), "a=1x4xNx8"),
    ],
)
def test_shape_gives_an_inner_tensor_the_size_that_was_lost(read, first, advice):
    nodes = [first, node("Relu", "a", "b"), node("Conv", "b w", "c"), node("Conv", "c w", "y")]
    content = model(nodes, [1, 4, 8, 8], w=ones(4, 4, 1, 1), keep=ones(8, dtype=bool)).SerializeToString()
    (error,) = read(content, "net.onnx")[1].errors
    assert re.search(f"2 layer.* 'a', .* {first.op_type} node: .* --shape {advice}$", error)
    counts, workload = read(content, "net.onnx", shapes={"a": [1, 4, 5, 8]})
    assert (counts, workload.errors) == ({"fwd-fp32-NCHW-n1-c4-k4-g1-i5x8-f1x1-p0x0-s1x1-d1x1": 2}, [])


def test_operators_that_an_older_opset_defines_only_as_functions_pass_their_sizes_on(read):
    nodes = [
        node("MeanVarianceNormalization", "x", "a"),
        node("GreaterOrEqual", "a a", "b"),
        node("Cast", "b", "c", to=TYPES.FLOAT),
        node("Conv", "c w", "y"),
    ]
    layers = model(nodes, [1, 4, 8, 8], w=ones(4, 4, 1, 1))
    layers.opset_import[0].version = 13
    (problem,) = read(layers.SerializeToString(), "net.onnx")[1].problems
    assert problem.input == (1, 8, 8)


def test_bf16_may_be_newer_than_the_models_opset(read):
    nodes = [halved("x", "a"), node("Conv", "a w", "b"), node("Conv", "b w", "y")]
    layers = model(nodes, [1, 4, 8, 8], TYPES.BFLOAT16, w=ones(4, 4, 1, 1, dtype=ml_dtypes.bfloat16))
    layers.opset_import[0].version = 17
    assert list(read(layers.SerializeToString(), "net.onnx")[0].values()) == [2]


def test_a_model_is_known_by_its_content(read):
    assert sum(read(network(1), "model.pb")[0].values()) == 3


def test_nodes_may_come_in_any_order(read):
    branch = body([node("Conv", "a w", "t")], "", "t")
    nodes = [
        node("Conv", "b w", "y"),
        node("If", "yes", "b", then_branch=branch),
        halved("c", "a"),
        halved("x", "c"),
    ]
    assert tails(read, nodes, yes=np.array(True))[0] == ["fwd-fp32-i2x2"]


def test_4_bit_weights_may_be_newer_than_the_models_opset(read):
    nodes = [node("DequantizeLinear", "w s", "wq"), node("Conv", "x wq", "y")]
    layer = model(nodes, [1, 4, 8, 8], w=ones(4, 4, 1, 1, dtype=ml_dtypes.int4), s=ones())
    layer.opset_import[0].version = 17
    counts, workload = read(layer.SerializeToString(), "net.onnx")
    assert (len(counts), workload.errors) == (1, [])


def test_a_batch_beside_no_model_gets_a_note():
    assert list(read_workload(["demo"], batch=4).notes.values()) == ["--batch"]
