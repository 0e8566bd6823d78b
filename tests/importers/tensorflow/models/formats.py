"""SavedModels that use each part of the format. Each saves itself, and returns some calls' arguments."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.importers.tensorflow.models.exporting import Spec, first_version, save, save_session, v1
from tests.importers.tensorflow.ops.building import ELEMENTS, FLOATS, f32, i64, raw, texts


def variables_of_every_dtype(folder, n):
    held = {
        str(at): tf.Variable(n(2, 3, dtype=dtype)) for at, dtype in enumerate([*ELEMENTS, *FLOATS, "uint8"])
    }
    held |= {
        "scalar": tf.Variable(b"\xff"),
        "empty": tf.Variable(n(0, 2)),
        "open": tf.Variable(n(4), shape=[None]),
    }
    save(folder, lambda: {name: variable.read_value() for name, variable in held.items()}, [], held)
    return [{}]


def sliced_across_shards(folder, n):
    table = tf.Variable(n(300, 7))
    policy = tf.train.experimental.MaxShardSizePolicy(2000)
    options = tf.saved_model.SaveOptions(experimental_sharding_callback=policy)
    save(
        folder, lambda ids: {"rows": tf.gather(table, ids)}, [Spec([None], tf.int64)], table, options=options
    )
    assert len(list(Path(folder).glob("variables/*.data-*"))) > 2
    return [{"ids": np.arange(300)}]


def an_index_of_many_blocks(folder, n):
    held = {f"{'long name ' * 100}{at}"[::-1]: tf.Variable(n(2)) for at in range(300)}
    save(folder, lambda: {"all": tf.stack(list(held.values()))}, [], held)
    return [{}]


def _mutable_tables(folder, n, anonymous):
    kinds, options = tf.lookup.experimental, {"experimental_is_anonymous": anonymous}
    tables = [
        kinds.MutableHashTable(tf.int64, tf.float32, -1.0, **options),
        kinds.MutableHashTable(tf.int64, tf.float32, [0.0, 0.0], **options),
        kinds.DenseHashTable(tf.int64, tf.float32, -2.0, -8, -9, **options),
    ]
    for table, shape in zip(tables, [(3,), (3, 2), (3,)]):
        table.insert(i64([1, 2, 3]), n(*shape))
        table.remove(i64([2]))

    def serve(keys):
        found = {str(at): table.lookup(keys) for at, table in enumerate(tables)}
        tables[0].insert(keys, found["0"] + 1)
        return found

    save(folder, serve, [Spec([None], tf.int64)], tables)
    return [{"keys": i64([3, 2, 7])}] * 2


def mutable_tables(folder, n):
    return _mutable_tables(folder, n, anonymous=False)


def anonymous_tables(folder, n):
    return _mutable_tables(folder, n, anonymous=True)


def tables_from_columns(folder, n):
    Path(f"{folder}.csv").write_bytes("één,1.5,x\r\ntwo,-2,y\r\nthree,3e2,z".encode())
    text, line = tf.lookup.TextFileInitializer, tf.lookup.TextFileIndex.LINE_NUMBER
    weights = tf.lookup.StaticHashTable(
        text(f"{folder}.csv", tf.string, 0, tf.float32, 1, delimiter=","), 0.0
    )
    places = text(f"{folder}.csv", tf.string, 0, tf.int64, line, 2, ",", value_index_offset=10)
    numbers = tf.lookup.StaticHashTable(places, -1)
    save(
        folder,
        lambda x: {"weight": weights[x], "number": numbers[x]},
        [Spec([None], tf.string)],
        weights,
        numbers,
    )
    return [{"x": texts(["three", "één", "four"])}]


def assets_read_by_the_init_op(folder, n):
    Path(f"{folder}.txt").write_text("no\nyes\n")
    with first_version() as session:
        path = tf.constant(f"{folder}.txt")
        v1.add_to_collection(v1.GraphKeys.ASSET_FILEPATHS, path)
        table, whole = raw.HashTable(key_dtype=tf.string, value_dtype=tf.int64), v1.Variable("")
        fill = raw.InitializeTableFromTextFile(
            table_handle=table, filename=path, key_index=-2, value_index=-1
        )
        v1.add_to_collection(
            v1.GraphKeys.TABLE_INITIALIZERS, tf.group(fill, whole.assign(tf.io.read_file(path)))
        )
        x = v1.placeholder(tf.string, [None])
        found = raw.LookupTableFind(table_handle=table, keys=x, default_value=i64(-1))
        save_session(folder, session, {"x": x}, {"found": found, "whole": tf.identity(whole)})
    return [{"x": texts(["yes", "maybe"])}]


def an_input_with_a_default(folder, n):
    with first_version() as session:
        x, scale = v1.placeholder(tf.float32), v1.placeholder_with_default(2.0, [])
        y = tf.nn.relu(x * scale - v1.get_variable("bias", initializer=0.5))
        save_session(folder, session, {"x": x, "scale": scale}, {"y": y, "total": tf.reduce_sum(y)})
    return [{"x": n(2, 3)}, {"x": n(4), "scale": f32(3)}]
