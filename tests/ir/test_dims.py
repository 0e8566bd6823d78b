"""The size algebra agrees with integer arithmetic under every binding of its symbols."""

import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncflow.ir import INT64, dims, tensor

A, B, C = SYMBOLS = [dims.symbol(name) for name in "abc"]


def divided(a, b):
    return 0 if b == 0 else a // b


# Each operation on sizes, and on plain integers.
OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (divided, divided),
    (lambda a, b: a - divided(a, b) * b, lambda a, b: a - divided(a, b) * b),
    (dims.maximum, max),
    (dims.minimum, min),
]
expressions = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(-4, 6),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
bindings = st.lists(st.fixed_dictionaries(dict.fromkeys(SYMBOLS, st.integers(0, 7))), min_size=4, max_size=4)
thorough = settings(max_examples=500, deadline=None, derandomize=True)


def evaluate(expression, values=None):
    if not isinstance(expression, tuple):
        return expression if values is None else values.get(expression, expression)
    operation, a, b = expression
    return operation[values is not None](evaluate(a, values), evaluate(b, values))


@thorough
@given(expressions, bindings)
def test_the_normal_form_has_the_value_and_the_proved_sign_of_the_expression(expression, each):
    size = evaluate(expression)
    for values in each:
        expected = evaluate(expression, values)
        assert dims.substitute(size, values) == expected
        assert expected >= 0 or not dims.is_nonnegative(size)
        assert expected <= 0 or not dims.is_nonnegative(-size)


@thorough
@given(expressions, st.sampled_from([B + 1, 2 * C, B * C, dims.relu(B - 2)]), bindings)
def test_substituting_a_size_for_a_symbol_keeps_the_value(expression, inner, each):
    size = dims.substitute(evaluate(expression), {A: inner, B: B, C: C})
    for values in each:
        assert dims.substitute(size, values) == evaluate(
            expression, {**values, A: dims.substitute(inner, values)}
        )


def test_equal_sizes_that_models_rely_on_have_one_form():
    assert (A * B * 12) // 4 // 3 == A * B
    assert (A * 6 + 7) // 2 == A * 3 + 3
    assert dims.minimum(A + B, A) == A
    assert dims.broadcast(A, 1, dims.broadcast(B, A)) == dims.broadcast(A, B)
    assert dims.symbol() != dims.symbol()


def test_padding_up_to_a_multiple_and_cropping_it_again_gives_the_size_back():
    size = dims.symbol("size")
    for block in 2, 3, 32:
        spare = (block - size % block) % block
        assert dims.is_nonnegative(spare) and dims.is_nonnegative(block - 1 - spare)
        assert not dims.is_nonnegative(spare - 1) and not dims.is_nonnegative(block - 2 - spare)
        assert dims.relu(dims.relu((size + spare) // block) * block - spare) == size


def test_a_type_shows_a_formula_only_if_a_reader_can_follow_it():
    one, other = dims.symbol(), dims.symbol()
    assert str(tensor([A + B, one + 1, one + other + 1], INT64)) == "int64[a+b, ?+1, ?]"
