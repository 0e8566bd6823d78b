"""What every format does about a file that isn't the model, or whose numbers ask for endless work."""

import io
import pickle
import zipfile

import onnx
import pytest

import asyncflow as af
from tests.importers.onnx.peer import parsed

HUGE = 2**40


@pytest.mark.parametrize("suffix", ["onnx", "tflite", "mlir", "pb"])
def test_a_git_lfs_pointer_gives_the_command_that_fetches_the_model(tmp_path, suffix):
    path = tmp_path / f"model.{suffix}"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    with pytest.raises(af.FormatError, match="git lfs pull"):
        af.load(path)


@pytest.mark.parametrize(
    ("other", "node"),
    [
        ("float", f"y = Split<num_outputs = {HUGE}>(x)"),
        ("float", f"y = LRN<size = {HUGE}>(x)"),
        ("float", f"y, places = MaxPool<kernel_shape = [{2**16}, {2**16}]>(x)"),
        (f"int64[{HUGE}]", "y = GatherND(x, other)"),
        ("float[a, b, c, d]", f"y = DeformConv<kernel_shape = [{2**16}, {2**16}]>(x, other, other)"),
        (f"float[{'1, ' * 21}20]", "y = GridSample(other, other)"),
    ],
)
def test_a_huge_number_in_an_onnx_node_is_refused(tmp_path, other, node):
    model = parsed(f"main(float[n, k, h, w] x, {other} other) => (float y) {{ {node} }}")
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(af.FormatError, match="must be from 0 to"):
        af.load(tmp_path / "model.onnx")


def test_a_huge_count_of_mlir_results_is_refused(tmp_path):
    (tmp_path / "model.mlir").write_text('%x:999999 = "tf.NoOp"() : () -> ()\n' * 3)
    with pytest.raises(af.FormatError, match="line 1: it names more results"):
        af.load(tmp_path / "model.mlir")


def zipped(name):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(name, "")
    return file.getvalue()


SAFETENSORS = (2).to_bytes(8, "little") + b'{"'
ONNX = parsed("main(float x) => (float y) { y = Neg(x) }").SerializeToString()


@pytest.mark.parametrize(
    ("name", "content", "advice"),
    [
        ("model.pth", b"", r"PyTorch.*torch\.onnx\.export"),
        ("pytorch_model.bin", zipped("archive/data.pkl"), r"PyTorch.*torch\.onnx\.export"),
        ("model.ckpt", pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch"),
        ("model.onnx", zipped("model/data.pkl"), "PyTorch"),
        ("model.safetensors", SAFETENSORS, r"safetensors.*torch\.onnx\.export"),
        ("weights.afb", SAFETENSORS, "safetensors"),
        ("model.keras", zipped("config.json"), r"Keras.*\.export"),
        ("model.joblib", b"", "skl2onnx"),
        ("model.pb", ONNX, r"suffix \.onnx"),
        ("model.bin", b"\x18\0\0\0TFL3", r"suffix \.tflite"),
        ("model.zip", zipped("saved_model.pb"), "Unpack"),
        ("model.onnx", b"\n<!DOCTYPE html>", "web page"),
        ("model.pbtxt", 'node { name: "x" }'.encode("utf-16"), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_another_kind_says_what_to_do(tmp_path, name, content, advice):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(af.FormatError, match=f"{name}: .*{advice}"):
        af.load(tmp_path / name)


@pytest.mark.parametrize(
    ("name", "advice"), [("model.safetensors", "optimum-cli"), ("onnx/model.onnx", r"mean .*model\.onnx")]
)
def test_a_hugging_face_folder_says_what_to_do(tmp_path, name, advice):
    (tmp_path / "onnx").mkdir()
    (tmp_path / name).touch()
    with pytest.raises(af.FormatError, match=advice):
        af.load(tmp_path)
