"""Initialisers that callers may set, and those that the model uses in several layouts."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import asyncflow as af
from tests.importers.onnx.peer import floats, ints, parsed, reals


@pytest.fixture
def load(tmp_path):
    """Gives the function after a save and a load, and the size of the saved file."""

    def load(text, **weights):
        model = parsed(text)
        model.graph.initializer.extend(
            numpy_helper.from_array(array, name) for name, array in weights.items()
        )
        onnx.save(model, tmp_path / "m.onnx")
        imported = af.load(tmp_path / "m.onnx")
        af.save(tmp_path / "m.afb", imported)
        saved = af.load(tmp_path / "m.afb", jit=False)
        assert saved.fingerprint == imported.fingerprint
        return saved["main"], (tmp_path / "m.afb").stat().st_size

    return load


TABLE, IDS = floats(300, 64), ints(7, 0, 299)


@pytest.mark.parametrize(
    "product", ["t = Transpose(w) y = MatMul(e, t)", "y = Gemm<transB = 1>(e, w)", "y = MatMul(e, copy)"]
)
def test_an_embedding_that_is_also_the_output_layer_is_stored_once(load, product):
    main, size = load(
        f"g (int64[n] i) => (float[n, 300] y) {{ e = Gather(w, i) {product} }}", w=TABLE, copy=TABLE.T
    )
    assert size < 1.1 * TABLE.nbytes
    np.testing.assert_allclose(main(IDS)["y"], TABLE[IDS] @ TABLE.T, atol=1e-4)


def test_a_weight_that_is_nearly_anothers_transpose_keeps_its_values(load):
    other = TABLE.T.copy()
    other[5, 9] += 1
    main, _ = load(
        "g (int64[n] i) => (float y) { e = Gather(w, i) y = MatMul(e, other) }", w=TABLE, other=other
    )
    np.testing.assert_allclose(main(IDS)["y"], TABLE[IDS] @ other, atol=1e-4)


def test_filters_that_may_be_set_are_stored_once(load):
    filters, x = floats(32, 32, 3, 3), floats(1, 32, 3, 3)
    main, size = load(
        "g (float[1, 32, 3, 3] x, float[32, 32, 3, 3] w) => (float y) { y = Conv(x, w) }", w=filters
    )
    assert size < 1.1 * filters.nbytes
    want = (x * filters).sum((1, 2, 3))
    np.testing.assert_allclose(
        [main(x)["y"].ravel(), main(x, w=-filters)["y"].ravel()], [want, -want], atol=1e-4
    )


def test_an_initialiser_that_must_be_constant_leaves_the_others_settable(load):
    text = """g (float[2, 1] price, float[1] discount, int64[k] axes, int64[1] times) => (float y) {
        less = Sub(price, discount)
        flat = Squeeze(less, axes)
        y = Tile(flat, times)
    }"""
    main, _ = load(text, discount=reals(0), axes=ints(1), times=ints(1))
    price = reals(10, 20)[:, None]
    assert main(price)["y"].tolist() == [10, 20]
    assert main(price, discount=reals(4), times=ints(2))["y"].tolist() == [6, 16, 6, 16]
    with pytest.raises(af.SignatureError, match="no argument 'axes'"):
        main(price, axes=ints(1))
