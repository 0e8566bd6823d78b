"""Each part of the SavedModel format, and MLIR, as TensorFlow writes them."""

import numpy as np
import pytest

import asyncflow as af
from asyncflow.importers.tensorflow.messages import read_message
from tests.importers.tensorflow.ops.graphs import assert_same
from tests.importers.tensorflow.ops.test_ops import IN_SAVED_MODELS

pytestmark = pytest.mark.tensorflow

MODELS = [
    "variables_of_every_dtype", "sliced_across_shards", "an_index_of_many_blocks", "mutable_tables",
    "anonymous_tables", "tables_from_columns", "assets_read_by_the_init_op", "an_input_with_a_default",
]  # fmt: skip


@pytest.fixture(scope="module")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    from tests.importers.tensorflow.models import formats
    from tests.importers.tensorflow.ops.building import Numbers

    root = tmp_path_factory.mktemp("formats")
    return {name: (root / name, getattr(formats, name)(str(root / name), Numbers(name))) for name in MODELS}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_agrees(name, saved):
    from tests.importers.tensorflow.models import exporting

    folder, calls = saved[name]
    # A session would make an anonymous table anew, and empty, for each run.
    oracle = exporting.eager_answers if name == "anonymous_tables" else exporting.answers
    exporting.assert_agrees(str(folder), calls, oracle=oracle)


def test_the_models_hold_the_ops_that_only_initialisers_may_use(saved):
    graphs = [
        read_message(folder / "saved_model.pb", "SavedModel").meta_graphs[0].graph_def
        for folder, _ in saved.values()
    ]
    bodies = [
        body for graph in graphs for body in (graph.node, *(f.node_def for f in graph.library.function))
    ]
    assert {node.op for body in bodies for node in body} >= IN_SAVED_MODELS


def test_tags_choose_a_graph_in_a_text_model(tf, tmp_path):
    from tests.importers.tensorflow.models.exporting import first_version, v1

    builder = v1.saved_model.Builder(str(tmp_path / "model"))
    for tags, factor in [(["train"], 2.0), (["serve"], 3.0), (["serve", "gpu"], 4.0)]:
        with first_version() as session:
            y = v1.get_variable("weight", initializer=10.0) * factor
            session.run(v1.global_variables_initializer())
            signatures = {
                "main": v1.saved_model.build_signature_def({}, {"y": v1.saved_model.build_tensor_info(y)})
            }
            if tags == ["train"]:
                builder.add_meta_graph_and_variables(session, tags, signatures)
            else:
                builder.add_meta_graph(tags, signatures)
    builder.save(as_text=True)
    loaded = [af.load(tmp_path / "model", tags=tags) for tags in (None, ["train"], ["gpu", "serve"])]
    assert [module["main"]()["y"] for module in loaded] == [30, 20, 40]


def test_sparse_and_ragged_tensors_are_passed_as_their_parts(tf, tmp_path):
    from tests.importers.tensorflow.models.exporting import first_version, save_session, v1

    with first_version() as session:
        links, rows = v1.sparse_placeholder(tf.float32, [None, None]), v1.ragged.placeholder(tf.int32, 1, [])
        outputs = {"turned": tf.sparse.transpose(links), "heads": rows[:, :1]}
        save_session(str(tmp_path / "model"), session, {"links": links, "rows": rows}, outputs)
    given = {"links.indices": [[0, 2], [1, 0]], "links.values": [5.0, 6.0], "links.dense_shape": [2, 3]}
    results = af.load(tmp_path / "model")["serving_default"](
        **given, **{"rows.values": [1, 2, 3], "rows.row_splits_0": [0, 2, 2, 3]}
    )
    assert {name: result.tolist() for name, result in results.items()} == {
        "turned.indices": [[0, 1], [2, 0]], "turned.values": [6, 5], "turned.dense_shape": [3, 2],
        "heads.values": [1, 3], "heads.row_splits_0": [0, 1, 1, 2],
    }  # fmt: skip


def test_a_models_own_gradient_is_used(tf, tmp_path):
    from tests.importers.tensorflow.models.exporting import save

    @tf.custom_gradient
    def rounded(x, step):
        size = tf.abs(x)
        return tf.round(x / step) * step, lambda g: (g * size, None)

    save(str(tmp_path / "model"), lambda x: {"y": rounded(x, x * 0 + 1) ** 2}, [tf.TensorSpec([None])])
    serve = af.load(tmp_path / "model")["serving_default"]
    assert af.grad(lambda x: serve(x)["y"].sum())(np.float32([1.25, -2.25])).tolist() == [2.5, -9]


def test_a_python_function_and_a_file_read_by_a_signature_are_refused(tf, tmp_path):
    from tests.importers.tensorflow.models.exporting import save

    def serve(path):
        return {
            "size": tf.numpy_function(len, [tf.io.read_file(path)], tf.int64),
            "odd": tf.math.zeta(2.0, 1.0),
        }

    save(str(tmp_path / "model"), serve, [tf.TensorSpec([], tf.string)])
    with pytest.raises(
        af.UnsupportedError, match=r"(?s)not supported: Zeta.*call Python.*: PyFunc, ReadFile"
    ):
        af.load(tmp_path / "model")


def mlir_functions(tf):
    filters = np.linspace(-1, 1, 36, dtype=np.float32).reshape(3, 3, 2, 2)
    return {
        "windows": lambda x: tf.nn.avg_pool2d(
            tf.nn.leaky_relu(tf.nn.conv2d(x, filters, 2, "SAME")), 2, 1, "SAME"
        ),
        "indexing": lambda x: [
            *tf.math.top_k(x[:, ::-2, ..., 0], 2),
            *tf.split(x, 2, -1),
            tf.argmax(x, 1, tf.int32),
        ],
        "rows": lambda x: tf.scan(
            lambda total, row: tf.cond(row[0, 0, 0] > 0, lambda: total + row, lambda: -row), x
        ),
        "text": lambda x: tf.strings.to_hash_bucket_fast(
            tf.strings.split(tf.as_string(x[:, 0, 0, 0]), ".").values, 9
        ),
        "ragged": lambda x: tf.ragged.boolean_mask(x[:, 0, :, 0], x[:, 0, :, 0] > 0).to_tensor(),
    }


@pytest.mark.parametrize("name", ["windows", "indexing", "rows", "text", "ragged"])
@pytest.mark.parametrize("source", ["function", "graph_def"])
def test_mlir_text_agrees(tf, name, source, tmp_path):
    function = tf.function(mlir_functions(tf)[name]).get_concrete_function(
        tf.TensorSpec([None, 5, 4, 2], name="x")
    )
    convert = getattr(tf.mlir.experimental, f"convert_{source}")
    text = convert(function) if source == "function" else convert(function.graph.as_graph_def(), "", True)
    (tmp_path / "model.mlir").write_text(text)
    x = np.random.default_rng(0).standard_normal((3, 5, 4, 2), np.float32)
    results = af.load(tmp_path / "model.mlir")["main"](x)
    names = [output.name for output in function.outputs] if source == "graph_def" else results
    for got, want in zip(map(results.get, names), tf.nest.flatten(function(x)), strict=True):
        assert_same(got, want.numpy())
