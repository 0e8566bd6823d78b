"""What every format does about a file that isn't the model, or whose numbers ask for endless work."""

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
