import numpy as np
import pytest

from solvers.reference import convolve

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
        (one_node([1, 4, "height", 8]), "node 'first': the shape of 'x' is [1, 4, 'height', 8]"),
        (one_node([1, 5, 8, 8]), "do not fit"),
        (one_node([1, 4, 2, 2]), "output would have the size"),
        (one_node(strides=[0, 1]), "strides must be 2 integers"),
        (one_node(auto_pad="FULL"), "auto_pad"),
        (one_node(operator="DeformConv"), "DeformConv is not supported"),
    ],
    ids=range(9),
)
def test_what_cannot_be_read_is_named(read, content, words):
    counts, workload = read(content, "bad.onnx")
    assert not counts
    assert words in workload.errors[0]
