"""Calls, branches, loops, lists, variables and tables."""

from contextlib import contextmanager
from functools import partial
from itertools import product

import numpy as np
import tensorflow as tf

from tests.importers.tensorflow.ops.building import apply, f32, flags, graph, i32, i64, op, raw, texts, v1


@contextmanager
def _dataflow():
    """TensorFlow 1's control flow: Switch, Merge and TensorArray."""
    v1.disable_control_flow_v2()
    try:
        yield
    finally:
        v1.enable_control_flow_v2()


def _in_both_styles(name, build, *inputs):
    return [graph(name, build, *inputs), graph(f"{name}_v1", _dataflow()(build), *inputs)]


def _in_turn(*steps):
    """The results of the steps, each of which waits for the one before."""
    results, waits = [], []
    for step in steps:
        with tf.control_dependencies(waits):
            waits = tf.nest.flatten(step())
            waits = [item if isinstance(item, tf.Operation) else tf.math.add_n([item]) for item in waits]
        results += [item for item in waits if not isinstance(item, tf.Operation)]
    return results


def forwarding(n):
    x = n(2, 3)
    for name in ("Identity", "Snapshot", "DeepCopy", "GuaranteeConst", "PreventGradient", "StopGradient"):
        yield op(name, x)
    yield op("IdentityN", (x, texts("a")))
    yield op("PlaceholderWithDefault", x, shape=[None, 3])
    yield graph("PlaceholderV2", tf.negative, x).of_version(22)
    yield op("Print", x, (x,), first_n=0)
    for name in ("CheckNumerics", "CheckNumericsV2"):
        yield op(name, x, message="x")
        yield op(name, f32([1, np.inf]), message="x").failing()
    for value in (f32(0), i32(3), texts(""), texts("a"), f32([0, 0]), flags(True)):
        yield op("ToBool", value)

    def after(make, x):
        with tf.control_dependencies([make(x)]):
            return -x

    for make in (
        lambda x: raw.NoOp(),
        lambda x: raw.ControlTrigger(),
        lambda x: raw.PrintV2(input="", end=""),
    ):
        yield graph("after", partial(after, make), x)
    for make in (
        tf.debugging.assert_positive,
        lambda x: raw.Assert(condition=tf.reduce_all(x > 0), data=[x]),
    ):
        yield graph("Assert", partial(after, make), f32([1, 2]))
        yield graph("Assert", partial(after, make), f32([1, -2])).failing()
    yield op("DeviceIndex", device_names=["GPU", "CPU"])

    def optional(x):
        some = raw.OptionalFromValue(components=[x])
        held = raw.OptionalGetValue(optional=some, output_types=[x.dtype], output_shapes=[x.shape])
        return held, raw.OptionalHasValue(optional=some), raw.OptionalHasValue(optional=raw.OptionalNone())

    yield graph("Optional", optional, x)


def calls(n):
    def nested(x):
        inner = tf.function(lambda x: (x * 2, tf.unique(tf.reshape(x, [-1])).idx))
        return tf.function(lambda x: inner(inner(x)[0]))(x)

    def checking(x):
        return tf.function(lambda x: (tf.debugging.assert_positive(x), x + 1)[1])(x)

    yield graph("PartitionedCall", nested, n(2, 3))
    yield graph("StatefulPartitionedCall", checking, f32([1, 2]))
    yield graph("StatefulPartitionedCall", checking, f32([1, -2])).failing()
    yield graph(
        "implements", tf.function(lambda x: tf.tanh(x) * x, experimental_implements="mine.gate"), n(2, 3)
    )
    yield graph(
        "BatchFunction", tf.nondifferentiable_batch_function(1, 8, 10)(lambda x: x * 3), n(2, 3)
    ).never_empty()


def branches(n):
    def two_ways(x, a, b):
        return tf.cond(a, lambda: (tf.cond(b, lambda: x * 2, lambda: x[:1]), 1), lambda: (-x, 2))

    def guarded(x, at):
        return tf.cond(at < 2, lambda: tf.gather(x, at), lambda: tf.debugging.check_numerics(x[0], "x"))

    def of_gradient(x, a):
        return tf.gradients(tf.cond(a, lambda: tf.sin(x * x), lambda: tf.exp(x) * x), x)

    for a, b in [(True, True), (True, False), (False, True)]:
        yield from _in_both_styles("If", two_ways, n(2, 3), flags(a), flags(b))
        yield graph("gradient", _dataflow()(of_gradient), n(3), flags(a and b))
    for at in (1, 5):
        yield from _in_both_styles("If", guarded, n(2), i32(at))
    for at, stateful in product((0, 1, -1, 7), (False, True)):
        ways = [
            tf.negative,
            partial(tf.debugging.check_numerics, message="x") if stateful else tf.exp,
            tf.square,
        ]
        yield graph(
            "Case",
            lambda x, at, ways=ways: tf.switch_case(at, [partial(way, x) for way in ways]),
            n(3),
            i32(at),
        )
    for taken in (False, True):
        yield graph(
            "Merge", lambda x, a: raw.Merge(inputs=list(raw.Switch(data=x, pred=a))), n(2), flags(taken)
        )
    yield graph("FakeParam", lambda: raw.Rank(input=raw.FakeParam(dtype=tf.float32, shape=[2, 3])))


def loops(n):
    def nested(x, count):
        def row(i, x):
            return i + 1, tf.while_loop(lambda j, x: j < i, lambda j, x: (j + 1, x * 0.5 + 1), (0, x))[1]

        return tf.while_loop(lambda i, x: i < count, row, (0, x))

    def growing(x, count):
        def step(i, x):
            return i + 1, tf.cond(tf.equal(i % 2, 0), lambda: tf.concat([x, x[:1]], 0), lambda: -x)

        return tf.while_loop(
            lambda i, x: i < count, step, (0, x), (tf.TensorShape([]), tf.TensorShape([None]))
        )

    def checked(x, count):
        return tf.while_loop(
            lambda i, x: i < count, lambda i, x: (i + 1, tf.debugging.check_numerics(x * x, "x")), (0, x)
        )

    def collecting(x, count):
        items = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[2])
        return tf.while_loop(
            lambda i, _: i < count, lambda i, a: (i + 1, a.write(i, x[:2] * tf.cast(i, x.dtype))), (0, items)
        )[1].stack()

    for build, count in product([nested, growing, checked, collecting], [0, 4]):
        yield from (case.never_empty() for case in _in_both_styles(build.__name__, build, n(3), i32(count)))
    for build in (
        lambda x: tf.map_fn(lambda row: tf.cumsum(row), tf.ensure_shape(x, [None, 3])),
        lambda x: tf.scan(lambda total, row: total * 0.5 + row, x, reverse=True),
        lambda x: tf.foldl(tf.maximum, x),
    ):
        yield from _in_both_styles("rows", build, n(4, 3))
    yield graph("gradient", lambda x, count: tf.gradients(checked(x, count)[1], x), n(3), i32(2))


def lists(n):
    floats, x = {"element_dtype": tf.float32}, n(4, 2)

    def of_rows(x):
        return apply("TensorListFromTensor", x, [2])

    def stacked(items, **options):
        return apply("TensorListStack", items, [2], **floats, **options)

    def reading(x, at):
        items = of_rows(x)
        return (
            apply("TensorListLength", items),
            apply("TensorListElementShape", items, shape_type=tf.int64),
            apply("TensorListGetItem", items, at, [2], **floats),
            apply("TensorListGather", items, [at, 0], [2], **floats),
            stacked(apply("TensorListResize", items, at + 3)),
            stacked(raw.ZerosLike(x=items)),
        )

    def writing(x, at):
        reserved = apply("TensorListReserve", [2], 3, **floats)
        return (
            stacked(apply("TensorListSetItem", reserved, at, x[0]), num_elements=3),
            stacked(apply("TensorListSetItem", reserved, 5, x[0], resize_if_index_out_of_bounds=True)),
            stacked(apply("TensorListScatterIntoExistingList", of_rows(x), x[:2], [3, at])),
            stacked(apply("TensorListScatterV2", x[:2], [at, 0], [2], 4)),
            stacked(apply("TensorListScatter", x[:2], [at, 0], [2])),
        )

    def as_a_stack(x):
        items = apply("EmptyTensorList", [2], -1, **floats)
        for at in range(3):
            items = apply("TensorListPushBack", items, x[at])
        items, last = apply("TensorListPopBack", items, [2], **floats)
        return stacked(items), last

    def pieces(x, lengths):
        items = apply("TensorListSplit", x, [-1, 2], lengths)
        return apply("TensorListConcatV2", items, [-1, 2], [], **floats), apply(
            "TensorListConcat", items, **floats
        )

    def arrays(x, lengths):
        split = tf.TensorArray(tf.float32, 3, infer_shape=False).split(x, lengths)
        scattered = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter([3, 1, 0, 2], x)
        results = split.concat(), scattered.gather([1, 3]), scattered.read(2), scattered.size()
        with tf.control_dependencies(results), tf.control_dependencies([scattered.close()]):
            return [tf.identity(result) for result in results]

    for build in (reading, writing):
        yield graph(build.__name__, build, x, i32(2))
        yield graph(build.__name__, build, x, i32(4)).failing()
    yield graph("stack", as_a_stack, x)
    yield graph("pieces", pieces, x, i64([1, 0, 3]))
    yield graph("arrays", _dataflow()(arrays), x, i64([1, 0, 3]))


def _resource(x, build):
    handle = raw.VarHandleOp(dtype=x.dtype, shape=x.shape, shared_name="v")
    read = partial(raw.ReadVariableOp, resource=handle, dtype=x.dtype)
    return _in_turn(
        lambda: raw.AssignVariableOp(resource=handle, value=x + 0), read, lambda: build(handle), read
    )


def variables(n):
    x, repeated = n(4, 2), i32([3, 0, 3])

    def on_resource(name, *inputs, **attributes):
        return graph(
            name, lambda x, *fed: _resource(x, lambda v: apply(name, v, *fed, **attributes)), x, *inputs
        ).never_empty()

    def on_reference(name, *inputs, maker="VariableV2", **attributes):
        def build(x, *fed):
            variable = apply(maker, shape=[4, 2], dtype=x.dtype)
            with tf.control_dependencies([raw.Assign(ref=variable, value=x)]):
                return apply(name, variable, *fed, **attributes)

        return graph(name, build, x, *inputs).never_empty()

    for how in ("", "Add", "Sub"):
        yield on_resource(f"Assign{how}VariableOp", n(4, 2))
        yield on_reference(f"Assign{how}", n(4, 2), maker="Variable")
    for how in ("Update", "Add", "Sub", "Max", "Min", "Mul", "Div"):
        yield on_resource(f"ResourceScatter{how}", repeated, n(3, 2))
        yield on_reference(f"Scatter{how}", repeated, n(3, 2))
        if how not in ("Mul", "Div"):
            yield on_resource(f"ResourceScatterNd{how}", repeated[:, None], n(3, 2))
            yield on_reference(f"ScatterNd{how}", i64([[3, 1], [0, 0]]), n(2))
    yield on_resource("ResourceScatterAdd", repeated, n())
    yield on_resource("ResourceScatterAdd", i32([4]), n(1, 2)).failing()
    yield on_resource("ResourceGather", n.below(4, 2, 3), dtype=tf.float32)
    yield on_resource("ResourceGather", n.below(2, 4, 3), dtype=tf.float32, batch_dims=1)
    yield on_resource("ResourceGatherNd", i32([[3, 1]]), dtype=tf.float32)
    yield on_resource("ResourceStridedSliceAssign", i32([1]), i32([4]), i32([2]), n(2, 2))
    yield on_reference("StridedSliceAssign", i32([1]), i32([4]), i32([2]), n(2, 2))
    yield on_resource("VariableShape")
    yield on_resource("VarIsInitializedOp")
    yield on_resource("DisableCopyOnRead")
    yield on_reference("IsVariableInitialized")
    yield on_reference("RefIdentity")
    yield graph(
        "RngReadAndSkip", lambda x: _resource(x, lambda v: apply("RngReadAndSkip", v, 1, 3)), i64([5, 0, 9])
    ).never_empty()

    def through_control_flow(x):
        variable = raw.VariableV2(shape=[4, 2], dtype=x.dtype)
        with tf.control_dependencies([raw.Assign(ref=variable, value=x)]):
            chosen = raw.RefMerge(inputs=list(raw.RefSwitch(data=variable, pred=True))).output
        return chosen + 0

    def through_a_loop(x):
        variable = raw.Assign(ref=raw.VariableV2(shape=[4, 2], dtype=x.dtype), value=x)

        def step(i, variable):
            return i + 1, raw.RefIdentity(input=variable)

        return tf.while_loop(lambda i, _: i < 3, step, (0, variable))[1] + 0

    yield graph("RefEnter", _dataflow()(through_a_loop), x).never_empty()
    yield graph("RefSwitch", through_control_flow, x).never_empty()


def tables(n):
    def read_only(maker, filler, keys, values, asked, default):
        version = "" if maker == "HashTable" else "V2"
        table = apply(maker, key_dtype=asked.dtype, value_dtype=default.dtype)
        filled = apply(filler + version, table, tf.constant(keys), tf.constant(values))
        with tf.control_dependencies([filled]):
            return apply(f"LookupTableFind{version}", table, asked, default), apply(
                f"LookupTableSize{version}", table
            )

    words, numbers = texts(["a", "", b"\xff"]), i64([5, -1, 2**40])
    for maker, filler in product(
        ["HashTable", "HashTableV2", "AnonymousHashTable"], ["InitializeTable", "LookupTableImport"]
    ):
        yield graph(
            maker,
            partial(read_only, maker, filler, words, numbers),
            texts([["", "b"], [b"\xff", "a"]]),
            i64(-7),
        )
    for values in (words, n(3)):
        yield graph(
            "HashTableV2",
            partial(read_only, "HashTableV2", "InitializeTable", numbers, values),
            i64([0, 5]),
            values[0, ...],
        )

    def mutable(maker, keys, values):
        version, row = "V2" * maker.endswith("V2"), {"value_shape": [2]} if values.shape.rank > 1 else {}
        if "Dense" in maker:
            free = [tf.constant(key, tf.int64) for key in (-8, -9)]
            table = apply(maker, *free, value_dtype=values.dtype, initial_num_buckets=8, **row)
        else:
            table = apply(maker, key_dtype=keys.dtype, value_dtype=values.dtype, **row)

        def exported():
            return tf.sort(
                apply(f"LookupTableExport{version}", table, Tkeys=keys.dtype, Tvalues=values.dtype).keys
            )

        find = partial(apply, f"LookupTableFind{version}", table, keys, tf.zeros(row.get("value_shape", [])))
        return _in_turn(
            find,
            lambda: apply(f"LookupTableInsert{version}", table, keys[1:], values[1:]),
            find,
            lambda: apply("LookupTableRemoveV2", table, keys[2:]) if version else raw.NoOp(),
            find,
            lambda: apply(f"LookupTableSize{version}", table),
            *[exported] * ("Dense" not in maker),
        )

    makers = {"MutableHashTable": (4,), "MutableHashTableOfTensors": (4, 2)}
    makers |= {f"{maker}V2": shape for maker, shape in makers.items()} | {"MutableDenseHashTableV2": (4, 2)}
    for maker, shape in makers.items():
        yield graph(maker, partial(mutable, maker), i64([3, 1, 4, 1]), n(*shape)).never_empty()


def optimisers(n):
    def case(name, slots, settings, gradient_at, **attributes):
        """Gives the variable and each slot after a step."""

        def build(g, *starts):
            if name.startswith("Resource"):
                state = [raw.VarHandleOp(dtype=g.dtype, shape=[4, 2], shared_name=x.name) for x in starts]
                filled = [raw.AssignVariableOp(resource=v, value=x + 0) for v, x in zip(state, starts)]
            else:
                state = [raw.VariableV2(shape=[4, 2], dtype=g.dtype) for _ in starts]
                filled = [raw.Assign(ref=v, value=x + 0) for v, x in zip(state, starts)]
            with tf.control_dependencies(filled):
                step = apply(name, *state, *settings[:gradient_at], g, *settings[gradient_at:], **attributes)
            with tf.control_dependencies([step]):
                if name.startswith("Resource"):
                    return [raw.ReadVariableOp(resource=v, dtype=g.dtype) for v in state]
                return [v + 0 for v in state]

        starts = [n.between(0.5, 2, 4, 2) for _ in range(1 + slots)]
        return graph(name, build, n(4, 2), *starts).never_empty()

    for kind in ("ResourceApply", "Apply"):
        yield case(f"{kind}GradientDescent", 0, [0.1], 1)
        yield case(f"{kind}Adadelta", 2, [0.1, 0.9, 0.01], 3)
        yield case(f"{kind}RMSProp", 2, [0.1, 0.9, 0.5, 0.01], 4)
        for flag in (False, True):
            yield case(f"{kind}Momentum", 1, [0.1, 0.9], 1, use_nesterov=flag)
            yield case(f"{kind}Adagrad", 1, [0.1], 1, update_slots=flag)
            yield case(f"{kind}AdagradV2", 1, [0.1, 0.01], 2, update_slots=flag)
            yield case(f"{kind}Adam", 2, [0.81, 0.64, 0.1, 0.9, 0.8, 0.01], 6, use_nesterov=flag)
    for flag in (False, True):
        yield case("ResourceApplyKerasMomentum", 1, [0.1, 0.9], 1, use_nesterov=flag)
