"""Control flow, sequences, functions, and the ways in which a model can be called."""

import numpy as np
import onnx
import pytest

import asyncflow as af
from asyncflow import onnx_backend
from tests.importers.onnx.peer import assert_agrees, floats, ints, one_node, parsed, reals

BOTH_WAYS = [{"x": floats(3, 2), "c": np.array(flag)} for flag in (True, False)]
TRIPS = [{"x": floats(2), "n": np.array(count)} for count in (0, 1, 4)]
MODELS = {
    "branches_of_different_ranks": (
        """g (float[a, 2] x, bool c) => (float[] y) {
            z = If (c) <then_branch = t () => (float[] r) { r = ReduceSum <keepdims = 0> (x) },
                        else_branch = e () => (float[] r) { r = Neg (x) }>
            y = Flatten <axis = 0> (z) }""",
        BOTH_WAYS,
    ),
    "a_branch_that_cannot_run_is_not_taken": (
        """g (float[3, 2] x, bool c) => (float[] y) <int64[1] five = {5}> {
            y = If (c) <then_branch = t () => (float[] r) { r = Neg (x) },
                        else_branch = e () => (float[] r) { r = Reshape (x, five) }> }""",
        BOTH_WAYS[:1],
    ),
    "a_state_that_grows": (
        """g (float[2] x, int64 n) => (float[] y) {
            y = Loop (n, "", x) <body = b (int64 i, bool c, float[k] s) => (bool d, float[l] t) {
                d = Identity (c)  t = Concat <axis = 0> (s, x) }> }""",
        TRIPS,
    ),
    "a_loop_that_stops_itself": (
        """g (float[2] x, int64 n) => (float[] y, float[] all) <bool go = {1}> {
            y, all = Loop ("", go, x) <
                body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[2] o) {
                d = Less (i, n)  t = Add (s, x)  o = Neg (t) }> }""",
        TRIPS,
    ),
    "stacked_outputs_of_no_trips": (
        """g (float[2] x, int64 n) => (float[] all) <bool go = {1}> {
            all = Loop (n, go) <body = b (int64 i, bool c) => (bool d, float[2] o) {
                d = Identity (c)  f = Cast <to = 1> (i)  o = Mul (x, f) }> }""",
        TRIPS,
    ),
    "nested_loops_that_fill_a_sequence": (
        """g (float[2] x, int64 n) => (seq(float[]) y) <bool go = {1}> {
            empty = SequenceEmpty ()
            y = Loop (n, go, empty) <body = b (int64 i, bool c, seq(float[]) s) => (bool d, seq(float[]) t) {
                d = Identity (c)
                v = Loop (i, go, x) <body = b2 (int64 j, bool e, float[2] u) => (bool f, float[2] w) {
                    f = Identity (e)  w = Mul (u, x) }>
                t = SequenceInsert (s, v) }> }""",
        TRIPS,
    ),
    "a_scan_backwards_along_another_axis": (
        """g (float[a, 2] x, float[a] s) => (float[] last, float[] all) {
            last, all = Scan (s, x) <num_scan_inputs = 1, scan_input_axes = [1], scan_input_directions = [1],
                scan_output_axes = [-1], scan_output_directions = [1],
                body = b (float[a] h, float[a] r) => (float[a] k, float[a] o) {
                    k = Sub (r, h)  o = Abs (k) }> }""",
        [{"x": floats(3, 2), "s": floats(3)}],
    ),
    "a_sequence_of_a_length_known_at_run_time": (
        """g (float[a, 2] x, int64 at) => (float[] y, int64 n) {
            rows = SplitToSequence <keepdims = 0> (x)  fewer = SequenceErase (rows, at)
            n = SequenceLength (fewer)  y = ConcatFromSequence <axis = 1, new_axis = 1> (fewer) }""",
        [{"x": floats(4, 2), "at": np.array(at)} for at in (0, -2)],
    ),
    "functions_with_attributes_and_defaults": (
        """g (float[a, 2] x) => (float[] y) { h = local.Twice <slope = 0.5> (x)  y = local.Leak (h) }
        <domain: "local", opset_import: ["": 21]>
        Leak <alpha: float = 0.25> (x) => (y) { y = LeakyRelu <alpha: float = @alpha> (x) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Twice <slope> (x) => (y) { h = local.Leak <alpha: float = @slope> (x)  y = local.Leak (h) }""",
        [{"x": floats(3, 2)}],
    ),
    "one_name_for_sizes_that_differ": (
        "g (float[n] a, float[n] b) => (float[] y) { y = Concat <axis = 0> (a, b) }",
        [{"a": floats(2), "b": floats(size, seed=1)} for size in (2, 5)],
    ),
    "an_input_with_a_default": (
        "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {2, 3}> { y = Mul (x, w) }",
        [{"x": floats(2)}, {"x": floats(2), "w": reals(5, 7)}],
    ),
    "an_input_of_any_rank": (
        "g (float[] x) => (float[] y) { t = Transpose (x)  y = Softmax (t) }",
        [{"x": floats(*shape)} for shape in ([3], [2, 3], [2, 1, 4, 3])],
    ),
    "outputs_that_are_inputs_or_weights": (
        "g (float[2] x) => (float[2] x, float[2] w) <float[2] w = {2, 3}> { y = Neg (x) }",
        [{"x": floats(2)}],
    ),
}


@pytest.mark.parametrize("jit", [False, True], ids=["numpy", "jit"])
@pytest.mark.parametrize("name", MODELS)
def test_agrees_with_onnx_runtime(name, jit):
    text, calls = MODELS[name]
    assert_agrees(parsed(text), *calls, jit=jit)


def test_nodes_may_be_listed_in_any_order():
    model = parsed("g (float[2] x) => (float[2] y) { y = Neg (h)  h = Abs (x) }")
    assert onnx_backend.run_model(model, [reals(-1, 2)], jit=False)[0].tolist() == [-1, -2]


def test_a_branch_that_cannot_run_fails_when_it_is_taken():
    model = parsed(MODELS["a_branch_that_cannot_run_is_not_taken"][0])
    with pytest.raises(af.OpError, match="Reshape"):
        onnx_backend.run_model(model, BOTH_WAYS[1], jit=False)


def test_every_missing_op_is_listed_at_once():
    model = parsed("""g (float[2] x, bool c) => (float[2] y) {
        a = local.First (x)  b = local.First (a)  d = local.Known (b)
        y = If (c) <then_branch = t () => (float[] r) { r = Second (d) },
                    else_branch = e () => (float[] r) { r = Neg (d) }> }
        <domain: "local", opset_import: ["": 21]>
        Known (x) => (y) { y = Third (x) }""")
    with pytest.raises(af.UnsupportedError, match=r"Second, Third, local\.First \(2 nodes\)"):
        onnx_backend.prepare(model)


def test_a_failure_names_the_file_and_the_node(tmp_path):
    model, _ = one_node("Gather", floats(3), ints(0), given=2)
    model.graph.node[0].name = "lookup"
    (tmp_path / "ranker.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(af.OpError, match=r"at ranker\.onnx \(Gather lookup\)"):
        af.load(tmp_path / "ranker.onnx")["main"](floats(3), ints(3))


def test_a_model_is_a_function_inside_another(tmp_path):
    (tmp_path / "model.onnx").write_bytes(
        one_node("MatMul", floats(1, 3), floats(3, 2))[0].SerializeToString()
    )
    model = af.load(tmp_path / "model.onnx")["main"]
    x = floats(4, 3)
    np.testing.assert_allclose(af.function(lambda x: model(x0=x + 1)["y0"])(x), (x + 1) @ floats(3, 2), 1e-5)


def draws(op, *inputs, **settings):
    model, arguments = one_node(op, *inputs, **settings)
    prepared = onnx_backend.prepare(model, jit=False)
    first, second = prepared.run(arguments)[0], prepared.run(arguments)[0]
    assert not np.array_equal(first, second)
    return first


def test_random_ops_follow_their_distributions_and_differ_from_call_to_call():
    ones = np.ones(80_000, np.float32)
    normal = draws("RandomNormalLike", ones, mean=3.0, scale=2.0)
    uniform = draws("RandomUniform", shape=[80_000], low=1.0, high=2.0, seed=1.0)
    dropped = draws("Dropout", ones, np.float32(0.2), np.array(True))
    classes = draws("Multinomial", np.log(reals([0.1, 0.6, 0.3])), sample_size=80_000)
    np.testing.assert_allclose([normal.mean(), normal.std()], [3, 2], atol=0.06)
    np.testing.assert_allclose([uniform.min(), uniform.mean(), uniform.max()], [1, 1.5, 2], atol=0.02)
    np.testing.assert_allclose([(dropped == 0).mean(), dropped.max()], [0.2, 1.25], atol=0.02)
    np.testing.assert_allclose(np.bincount(classes[0]) / 80_000, [0.1, 0.6, 0.3], atol=0.02)
    np.testing.assert_allclose(draws("Bernoulli", ones * 0.3).mean(), 0.3, atol=0.02)


@pytest.mark.parametrize("axes", ["", ", axes", ", axes, steps", ", last"])
def test_a_slice_whose_starts_have_a_length_known_only_at_run_time(axes):
    model = parsed(f"""
        g (float[n, 4, 5] x, int64[a] starts, int64[b] ends, int64[c] axes, int64[d] steps) => (float y)
        <int64[1] last = {{-1}}> {{ y = Slice(x, starts, ends{axes}) }}""")
    calls = [[[1], [9], [-1], [2]], [[1, -1], [3, -9], [2, 0], [1, -2]]][: 1 if "last" in axes else 2]
    names = "starts", "ends", "axes", "steps"
    assert_agrees(model, *({"x": floats(3, 4, 5), **dict(zip(names, np.array(call)))} for call in calls))


def test_a_steady_signals_spectrum_has_no_bin_that_rounds_to_zero():
    """A vocoder divides each imaginary part by the real one."""
    window, x = np.hanning(21)[:20].astype(np.float32), np.linspace(0.01, 1, 200, dtype=np.float32)
    signals = np.repeat(x[:, None], 20, axis=1)
    model, inputs = one_node("STFT", signals[..., None], np.int64(5), window)
    (got,) = onnx_backend.run_model(model, inputs, jit=False)
    assert got.dtype == np.float32 and got[..., 0].all()
    np.testing.assert_allclose(got[:, 0, :, 0], np.fft.rfft(signals.astype(float) * window).real, rtol=1e-5)


def test_an_older_onnx_packages_function_body_is_not_run_for_a_later_opset(monkeypatch):
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 23)
    with pytest.raises(af.UnsupportedError, match=r"HammingWindow.*upgrade onnx"):
        onnx_backend.prepare(one_node("HammingWindow", np.int32(8), opset=29)[0])
