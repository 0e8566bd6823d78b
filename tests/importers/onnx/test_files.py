"""External data, very large models, and damaged files."""

import gc
import random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import asyncflow as af
from tests.importers.onnx.peer import floats, ints, one_node, parsed, reals
from tests.importers.onnx.test_recorded import CORPUS

WEIGHTS = reals(1, 2, 3)


def written(model, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def point_outside(tensor, **entries):
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def with_external_weights(path, **entries):
    model, _ = one_node("Add", floats(3), WEIGHTS)
    point_outside(model.graph.initializer[0], **entries)
    return written(model, path)


def weights_in(path):
    return af.load(path, jit=False)["main"](np.zeros(3, np.float32))["y0"].tolist()


def test_external_data_may_be_in_a_subfolder_at_an_offset(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/weights").write_bytes(b"12345" + WEIGHTS.tobytes() + b"678")
    assert weights_in(with_external_weights(tmp_path / "m.onnx", location="data/weights", offset=5)) == [
        1,
        2,
        3,
    ]


def test_external_data_is_found_in_subgraphs_and_attributes_and_goes_into_saved_files(tmp_path):
    model = parsed("""g (bool c) => (float[3] y) {
        y = If (c) <then_branch = t () => (float[3] r) <float[3] w = {0, 0, 0}> { r = Neg (w) },
                    else_branch = e () => (float[3] r) { r = Constant <value = float[3] {0, 0, 0}> () }> }""")
    yes, no = (attribute.g for attribute in model.graph.node[0].attribute)
    for tensor in yes.initializer[0], no.node[0].attribute[0].t:
        tensor.ClearField("float_data")
        point_outside(tensor, location="weights")
    WEIGHTS.tofile(tmp_path / "weights")
    af.save(tmp_path / "m.afb", af.load(written(model, tmp_path / "m.onnx")))
    (tmp_path / "weights").unlink()
    main = af.load(tmp_path / "m.afb", jit=False)["main"]
    assert [main(flag)["y"].tolist() for flag in (True, False)] == [[-1, -2, -3], [1, 2, 3]]


def test_external_data_may_be_packed_in_four_bits(tmp_path):
    model, _ = one_node("DequantizeLinear", ints(0, 0, 0), np.float32(2), given=0)
    model.graph.initializer[0].data_type = TensorProto.INT4
    point_outside(model.graph.initializer[0], location="weights", offset=1)
    (tmp_path / "weights").write_bytes(b"\xff\xe1\x07" + b"\xff" * 9)
    assert af.load(written(model, tmp_path / "m.onnx"))["main"]()["y0"].tolist() == [2, -4, 14]


def test_a_download_cache_may_link_the_model_and_its_data_into_one_folder(tmp_path):
    with_external_weights(tmp_path / "blobs/1", location="weights")
    WEIGHTS.tofile(tmp_path / "blobs/2")
    (tmp_path / "snapshot").mkdir()
    (tmp_path / "snapshot/m.onnx").symlink_to("../blobs/1")
    (tmp_path / "snapshot/weights").symlink_to("../blobs/2")
    assert weights_in(tmp_path / "snapshot/m.onnx") == [1, 2, 3]


@pytest.mark.parametrize("location", ["../private", "{}/private", "link", "up/private", "up/../../private"])
def test_external_data_outside_the_folder_is_refused(tmp_path, location):
    WEIGHTS.tofile(tmp_path / "private")
    path = with_external_weights(tmp_path / "model/m.onnx", location=location.format(tmp_path))
    (tmp_path / "model/link").symlink_to("../private")
    (tmp_path / "model/up").symlink_to("..")
    with pytest.raises(af.FormatError, match=r"m\.onnx: .* outside the model's folder"):
        af.load(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "absent"}, "'absent' is missing"),
        ({"location": ""}, "is missing"),
        ({"location": "a\0b"}, "is damaged"),
        ({"location": "x" * 5000}, "can't read"),
        ({"location": "loop"}, "can't read|is missing"),
        ({"location": "weights", "offset": 4}, "takes 12 bytes from offset 4, but 'weights' has 12"),
        ({"location": "weights", "offset": -4}, "is damaged"),
        ({"location": "weights", "length": 8}, "is damaged"),
        ({"location": "weights", "length": "all"}, "is damaged"),
    ],
)
def test_faulty_external_data_is_a_format_error(tmp_path, entries, message):
    WEIGHTS.tofile(tmp_path / "weights")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(af.FormatError, match=rf"m\.onnx: .*({message})"):
        af.load(with_external_weights(tmp_path / "m.onnx", **entries))


def test_a_sparse_initialiser_is_made_dense(tmp_path):
    model, _ = one_node("Add", floats(3), WEIGHTS)
    del model.graph.initializer[:]
    parts = numpy_helper.from_array(reals(7), "x1"), numpy_helper.from_array(ints(2))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [3]))
    assert weights_in(written(model, tmp_path / "m.onnx")) == [0, 0, 7]


@pytest.mark.slow
def test_a_model_may_be_over_2_gb(tmp_path):
    rows, width = 2**19 + 8, 1024
    model, _ = one_node("Gather", floats(1, 1), ints(0), given=0)
    model.graph.initializer[0].dims[:] = rows, width
    point_outside(model.graph.initializer[0], location="weights")
    del model.graph.initializer[1]
    model.graph.input.append(helper.make_tensor_value_info("x1", TensorProto.INT64, ["n"]))
    with open(tmp_path / "weights", "wb") as file:
        file.seek(4 * width * (rows - 1))
        file.write(floats(width).tobytes())
    af.save(tmp_path / "m.afb", af.load(written(model, tmp_path / "m.onnx")))
    gc.collect()  # One copy of the weights at a time.
    try:
        picked = af.load(tmp_path / "m.afb")["main"](ints(rows - 1, 5))["y0"]
    finally:
        (tmp_path / "m.afb").unlink()
    np.testing.assert_array_equal(picked, [floats(width), np.zeros(width)])


@pytest.mark.parametrize(
    "content",
    [b"", b"some notes", b"\x08\x0a", bytes(100)],
)
def test_another_kind_of_file_is_a_format_error(tmp_path, content):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(af.FormatError, match=r"m\.onnx: .*not an ONNX model"):
        af.load(tmp_path / "m.onnx")


def test_a_file_cut_short_anywhere_is_a_format_error(tmp_path):
    model, _ = one_node("Add", floats(3), WEIGHTS)
    del model.opset_import[1:]
    content = model.SerializeToString()
    for length in range(len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:length])
        with pytest.raises(af.FormatError, match=r"m\.onnx"):
            af.load(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{ y = Neg (z) }", "nothing in the model computes 'z'"),
        ("{ z = Neg (x) }", "nothing in the model computes 'y'"),
        ("{ y = Neg (z)  z = Neg (y) }", "cycle"),
        ("{ y = Neg (x)  y = Abs (x) }", "'y' is computed twice"),
        ("{ y, z = Neg (x) }", "gives 1 outputs, not 2"),
        ("{ y = Concat (x, x) }", "Concat y.*axis"),
        ("{ y = Concat <axis = 3> (x, x) }", "Concat y.*axis 3"),
        ("{ y = Concat <axis = 0.0> (x, x) }", "'axis' must be of type INT"),
        ("<float[3] w = {1, 2, 3}> { y = MatMul (x, w) }", "MatMul y"),
        ("<float[3] w = {1, 2}> { y = Neg (w) }", "tensor 'w' is damaged"),
        (
            '{ y = local.F (x) } <domain: "local", opset_import: ["local": 1]>'
            "F (x) => (y) { y = local.F (x) }",
            "recursive",
        ),
    ],
)
def test_an_invalid_graph_is_a_format_error(tmp_path, body, message):
    with pytest.raises(af.FormatError, match=rf"m\.onnx.*{message}"):
        af.load(written(parsed(f"g (float[2] x) => (float[2] y) {body}"), tmp_path / "m.onnx"))


@pytest.mark.parametrize("count", [20, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["scripted_while_if", "sklearn_tfidf_logistic", "quantised_qdq_cnn"])
def test_a_changed_byte_is_refused_by_name_or_loads_and_saves(tmp_path, name, count):
    content, rng, refusals = (CORPUS / name / "model.onnx").read_bytes(), random.Random(name), 0
    for _ in range(count):
        changed, at = bytearray(content), rng.randrange(len(content))
        changed[at] = rng.choice([rng.randrange(256), changed[at] ^ 1 << rng.randrange(8)])
        (tmp_path / "m.onnx").write_bytes(changed)
        try:
            af.save(tmp_path / "m.afb", af.load(tmp_path / "m.onnx"))
        except (af.FormatError, af.UnsupportedError) as error:
            assert "m.onnx" in str(error)
            refusals += 1
        else:
            af.load(tmp_path / "m.afb")
    assert refusals
