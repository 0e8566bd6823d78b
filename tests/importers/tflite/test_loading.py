"""Signatures, shapes and state, and files that can't be loaded."""

from pathlib import Path

import numpy as np
import pytest

import asyncflow as af
from tests.importers.tflite import cases_arrays, cases_recurrent
from tests.importers.tflite.building import Numbers, one
from tests.importers.tflite.cases import all_cases
from tests.importers.tflite.writer import Operator, Subgraph, Tensor, fixed, given, write

INT8_MODEL = Path(__file__).with_name("corpus") / "tflite_int8" / "model.tflite"


@pytest.fixture
def load(tmp_path):
    def load(content):
        (tmp_path / "model.tflite").write_bytes(content)
        return af.load(tmp_path / "model.tflite", jit=False)

    return load


def only(results):
    (result,) = results.values()
    return result.tolist()


def negation(x):
    y = Tensor("float32", x.shape, name="y")
    return [Subgraph([x], [y], [Operator("NEG", [x], [y])])]


def test_without_signatures_the_tensors_give_the_names(load):
    module = load(write(negation(Tensor("float32", (2,), name="x:0"))))
    assert list(module) == ["main"]
    assert module["main"](**{"x:0": np.float32([1, -2])})["y"].tolist() == [-1, 2]


def test_a_signatures_inputs_must_be_named(load):
    (graph,) = one("SUB", np.zeros(1, np.float32), np.zeros(1, np.float32))
    module = load(
        write([graph], {"take": (0, dict(zip("ba", graph.inputs[::-1])), {"rest": graph.outputs[0]})})
    )
    assert module["take"](a=[5.0], b=[1.0])["rest"].tolist() == [4]
    with pytest.raises(af.SignatureError, match="by name: b=, a="):
        module["take"]([5.0], [1.0])


def test_a_signature_that_cannot_run_fails_alone(load):
    (good,), (bad,) = (one(name, np.zeros(1, np.float32)) for name in ("NEG", "CUSTOM:Mine"))
    entries = {
        name: (at, {"x": graph.inputs[0]}, {"y": graph.outputs[0]})
        for at, (name, graph) in enumerate({"infer": good, "train": bad}.items())
    }
    module = load(write([good, bad], entries))
    assert list(module) == ["infer"] and only(module["infer"]([2.0])) == [-2]
    with pytest.raises(af.UnsupportedError, match=r"'train' can't run: .*CUSTOM:Mine"):
        module["train"]


def test_a_sum_has_its_operands_type_whatever_the_file_declares(load):
    x, wrong = given(np.uint8([100, 200]), 0.5), Tensor("float32", None, 1.0)
    assert only(load(write(one("ADD", x, given(x.example, 0.5), out=wrong)))["main"](*[x.example] * 2)) == [
        100,
        200,
    ]


def test_only_the_sizes_that_the_file_leaves_open_may_vary(load):
    main = load(write(negation(Tensor("float32", (1, 2), dynamic=(0,)))))["main"]
    assert main(np.ones((5, 2), np.float32))["y"].shape == (5, 2)
    with pytest.raises(af.SignatureError):
        main(np.ones((1, 3), np.float32))


def test_a_scalar_is_told_from_an_input_of_any_rank(load):
    matrix = np.ones((2, 3), np.float32)
    assert load(write(negation(Tensor("float32", None))))["main"](matrix)["y"].shape == (2, 3)
    with pytest.raises(af.SignatureError):
        load(write(negation(Tensor("float32", ()))))["main"](matrix)


def test_in_a_file_from_before_ranks_were_marked_an_empty_shape_is_a_scalar(load):
    main = load(write(one("MUL", np.zeros(2, np.float32), np.zeros((), np.float32)), marks_ranks=False))[
        "main"
    ]
    assert only(main([1.0, 2.0], 3.0)) == [3, 6]
    with pytest.raises(af.SignatureError):
        main([1.0, 2.0], [3.0, 3.0])


def test_a_variable_keeps_its_value_between_calls_and_through_a_save(load, tmp_path):
    module = load(write(cases_arrays.accumulator(Numbers(""))))
    totals = [only(module["main"]([10.0, 10.0])) for _ in range(2)]
    assert totals == [[11, 12], [21, 22]]
    af.save(tmp_path / "model.afb", module)
    assert only(af.load(tmp_path / "model.afb")["main"]([1.0, 1.0])) == [22, 23]


def test_a_recurrent_layers_state_does_not_leak_into_the_next_call(load):
    for subgraphs in cases_recurrent.recurrent(Numbers("")):
        main, x = load(write(subgraphs))["main"], subgraphs[0].inputs[0].example
        np.testing.assert_equal(main(x), main(x))


@pytest.mark.parametrize(
    "case", [case for case in all_cases() if case.family == "single_steps"], ids=lambda case: case.name
)
def test_kept_state_makes_two_calls_of_a_step_equal_two_steps(case, tmp_path):
    (graph,), (first, second) = case.subgraphs, case.examples
    step = Subgraph(graph.inputs[:1], graph.operators[0].outputs, graph.operators[:1])
    (tmp_path / "step.tflite").write_bytes(write([step]))
    module = af.load(tmp_path / "step.tflite", keep_state=True, jit=False)
    module["main"](first)
    af.save(tmp_path / "step.afb", module)
    (want,) = case.run(tmp_path, jit=False)
    for each in (module, af.load(tmp_path / "step.afb", jit=False)):
        assert only(each["main"](second)) == want.tolist()


def test_a_recurrent_layer_takes_any_batch_although_its_state_is_declared_for_one(load):
    (graph,) = next(cases_recurrent.recurrent(Numbers("")))
    x = graph.inputs[0].example
    (whole,) = load(write([graph]))["main"](x).values()
    graph.inputs[0].dynamic, graph.operators[0].inputs[-1].shape = (0, 1), (1, 4)
    (part,) = load(write([graph]))["main"](np.tile(x[:, :3], (2, 1, 1))).values()
    np.testing.assert_allclose(part, np.tile(whole[:, :3], (2, 1, 1)), rtol=1e-5, atol=1e-6)


def test_an_input_of_any_rank_can_be_reduced_whole(load):
    x, rank, axes, total = Tensor("float32"), Tensor("int32", ()), Tensor("int32"), Tensor("float32")
    operators = [
        Operator("RANK", [x], [rank]),
        Operator("RANGE", [fixed(0), rank, fixed(1)], [axes]),
        Operator("SUM", [x, axes], [total]),
    ]
    main = load(write([Subgraph([x], [total], operators)]))["main"]
    assert [only(main(np.ones(shape, np.float32))) for shape in [(), (2, 3)]] == [1, 6]


def test_sizes_that_an_einsum_merges_stay_known(load):
    x, y = Tensor("float32", (1, 2, 3), dynamic=(0,)), Tensor("float32")
    shape, merged = Tensor("int32", (3,)), Tensor("int32", (2,))
    operators = [
        Operator("SHAPE", [x], [shape]),
        Operator("UNSORTED_SEGMENT_PROD", [shape, fixed([0, 1, 1]), fixed(2)], [merged]),
        Operator("RESHAPE", [x, merged], [y]),
    ]
    main = load(write([Subgraph([x], [y], operators)]))["main"]
    assert ", 6]" in repr(main)
    assert np.shape(only(main(np.ones((4, 2, 3), np.float32)))) == (4, 6)


@pytest.mark.parametrize("name", ["GATHER", "EMBEDDING_LOOKUP"])
@pytest.mark.parametrize("index", [-1, 3])
def test_an_index_out_of_range_fails_and_names_the_operator(load, name, index):
    operands = [fixed([1.0, 2.0, 3.0]), np.int32([0])]
    main = load(write(one(name, *operands[:: 1 if name == "GATHER" else -1], out="float32")))["main"]
    with pytest.raises(af.OpError, match=f"model.tflite.*{name}"):
        main([index])


def test_integer_division_by_zero_fails(load):
    with pytest.raises(af.OpError, match="division by zero"):
        load(write(one("DIV", np.int32([1]), np.int32([1]))))["main"]([1], [0])


def test_every_missing_op_is_listed_unless_no_signature_reaches_it(load):
    x = given(np.zeros(1, np.float32))

    def using(*names):
        return Subgraph([x], [x], [Operator(name, [x], [Tensor("float32")]) for name in names])

    with pytest.raises(
        af.UnsupportedError, match=r"CUSTOM:FlexWriteFile, CUSTOM:Mine, LSH_PROJECTION, builtin 999\."
    ):
        load(
            write(
                [
                    using("LSH_PROJECTION", "NEG", "CUSTOM:Mine", "999", "CUSTOM:FlexWriteFile"),
                    using("SKIP_GRAM"),
                ]
            )
        )


def test_a_form_that_cannot_be_imported_names_the_operator_and_the_reason(load):
    with pytest.raises(af.UnsupportedError, match=r"ARG_MAX.*the axis must be a constant"):
        load(write(one("ARG_MAX", np.zeros((2, 2), np.float32), np.int32([0]), out="int32")))


@pytest.mark.parametrize(
    ("subgraphs", "reason"),
    [
        (one("ADD", np.zeros(2, np.float32), np.zeros(3, np.float32)), "ADD.*don't broadcast"),
        (one("NEG", np.zeros(2, np.float32), out="int32"), "declared as int32"),
        (one("NEG", Tensor("float32", (2,))), "has no value"),
        (one("NEG", Tensor("float32", (3,), constant=np.zeros(2, np.float32))), "don't fill"),
        (one("DEQUANTIZE", fixed(np.int8([1, 2, 3]), [0.1, 0.2]), out="float32"), "2 scales"),
        (one("CONV_2D", np.zeros((1, 2, 2, 1), np.float32), None, None), "CONV_2D"),
        (one("STABLEHLO_COMPOSITE", np.zeros(2, np.float32), subgraph=0), "calls itself"),
        (one("STABLEHLO_COMPOSITE", np.zeros(2, np.float32), subgraph=4), "subgraph 4"),
    ],
)
def test_an_inconsistent_model_is_a_format_error(load, subgraphs, reason):
    with pytest.raises(af.FormatError, match=f"model.tflite.*{reason}"):
        load(write(subgraphs))


def test_a_half_copied_file_is_a_format_error(load):
    content = INT8_MODEL.read_bytes()
    for length in [*range(0, len(content), 97), len(content) - 4]:
        with pytest.raises(af.FormatError, match=r"model\.tflite"):
            load(content[:length])


@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.slow)])
def test_a_file_with_changed_bytes_loads_or_gives_our_own_error(load, count):
    content, random, refused = INT8_MODEL.read_bytes(), np.random.default_rng(0), 0
    for _ in range(count):
        changed = bytearray(content)
        for at in random.integers(0, len(content), 3):
            changed[at] = random.integers(256)
        try:
            load(bytes(changed))
        except (af.FormatError, af.UnsupportedError) as error:
            assert "model.tflite" in str(error)
            refused += 1
    assert refused > count // 4
