"""Models of text, tables, graphs and series. Each saves itself, and returns some calls' arguments."""

import numpy as np
import tensorflow as tf
import tf_keras

from tests.importers.tensorflow.models.exporting import Spec, first_version, save, save_session, v1
from tests.importers.tensorflow.ops.building import f32, i32, i64, texts

layers = tf_keras.layers


def beam_search(folder, n):
    embedding, mixing, beams = tf.Variable(n(11, 8)), tf.Variable(n(8, 24) / 3), 3

    def serve(first, limit):
        batch = tf.shape(first)[0]
        tokens = tf.repeat(first[:, None, None], beams, axis=1)
        scores = tf.tile([[0.0] + [-1e9] * (beams - 1)], [batch, 1])
        cache = tf.zeros([batch, beams, 0, 16])
        for _ in tf.range(limit):
            tf.autograph.experimental.set_loop_options(
                shape_invariants=[
                    (tokens, tf.TensorShape([None, beams, None])),
                    (cache, tf.TensorShape([None, beams, None, 16])),
                    (scores, tf.TensorShape([None, beams])),
                ]
            )
            mixed = tf.nn.embedding_lookup(embedding, tokens[..., -1]) @ mixing
            cache = tf.concat([cache, mixed[:, :, None, 8:]], 2)
            attention = tf.nn.softmax(tf.einsum("bkd,bktd->bkt", mixed[..., :8], cache[..., :8]))
            logits = tf.matmul(
                tf.einsum("bkt,bktd->bkd", attention, cache[..., 8:]), embedding, transpose_b=True
            )
            scores, best = tf.math.top_k(
                tf.reshape(scores[..., None] + tf.nn.log_softmax(logits), [batch, -1]), beams
            )
            cache = tf.gather(cache, best // 11, batch_dims=1)
            tokens = tf.concat([tf.gather(tokens, best // 11, batch_dims=1), best[..., None] % 11], 2)
            if tf.reduce_all(tf.reduce_any(tokens == 0, axis=2)):
                break
        return {"tokens": tokens, "scores": scores}

    save(folder, serve, [Spec([None], tf.int32), Spec([], tf.int32)], embedding, mixing)
    return [{"first": i32([3, 7]), "limit": i32(5)}, {"first": i32([1]), "limit": i32(0)}]


def two_tower_retrieval(folder, n):
    kinds = {"query": "string", "city": "string", "age": "float32", "device": "int64"}
    given = {name: layers.Input((1,), name=name, dtype=dtype) for name, dtype in kinds.items()}
    words = layers.TextVectorization(ngrams=2, output_mode="tf_idf")
    words.adapt(["red shoes", "blue suede shoes!", "a red hat"])
    band = layers.Discretization([18.0, 40.0, 65.0])(given["age"])
    features = [
        words(given["query"]),
        layers.StringLookup(vocabulary=["oslo", "lima"], num_oov_indices=2, output_mode="one_hot")(
            given["city"]
        ),
        layers.HashedCrossing(7, output_mode="one_hot")((band, given["device"])),
        layers.Flatten()(layers.Embedding(9, 3)(layers.Hashing(9, salt=[3, 4])(given["device"]))),
        layers.CategoryEncoding(4, output_mode="count")(band),
    ]
    user = tf.math.l2_normalize(layers.Dense(6)(layers.Concatenate()(features)), -1)
    scores, items = tf.math.top_k(layers.Dense(40, use_bias=False)(user), 3)
    names = layers.StringLookup(vocabulary=[f"item {at}" for at in range(39)], invert=True)(items)
    tf_keras.Model(given, {"scores": scores, "items": names}).save(folder)
    columns = texts(["Red SHOES?", ""]), texts(["lima", "rome"]), f32([30, 70]), i64([5, -2])
    return [{name: column[:, None] for name, column in zip(kinds, columns)}]


def feature_columns(folder, n):
    columns, vocabulary = tf.feature_column, f"{folder}.txt"
    tf.io.write_file(vocabulary, "news\nsport\nmusic\n")
    with first_version() as session:
        age = columns.numeric_column("age", default_value=20.0)
        topic = columns.categorical_column_with_vocabulary_file("topic", vocabulary, num_oov_buckets=2)
        weighted = columns.weighted_categorical_column(
            columns.categorical_column_with_hash_bucket("tag", 20), "weight"
        )
        wide = [columns.crossed_column([columns.bucketized_column(age, [25, 50]), topic], 30), weighted]
        deep = [
            age,
            columns.indicator_column(topic),
            columns.embedding_column(weighted, 4, "sqrtn", max_norm=0.5),
        ]
        records = v1.placeholder(tf.string, [None])
        parsed = tf.io.parse_example(records, v1.feature_column.make_parse_example_spec(wide + deep))
        with v1.variable_scope("parts", partitioner=v1.fixed_size_partitioner(3)):
            logits = v1.feature_column.linear_model(parsed, wide, 2)
            logits += v1.feature_column.input_layer(parsed, deep) @ v1.get_variable("dense", [10, 2]) / 20
        classes = tf.tile(tf.as_string(tf.range(2))[None], [tf.shape(logits)[0], 1])
        save_session(
            folder, session, {"inputs": records}, {"scores": tf.nn.softmax(logits), "classes": classes}
        )

    full = tf.train.Example()
    full.features.feature["age"].float_list.value.append(33)
    full.features.feature["topic"].bytes_list.value.extend([b"music", b"other"])
    full.features.feature["tag"].bytes_list.value.extend([b"a", b"b"])
    full.features.feature["weight"].float_list.value.extend([0.5, 2])
    return [{"inputs": texts([full.SerializeToString(), b""])}]


def graph_attention(folder, n):
    weights, attention = tf.Variable(n(5, 4)), tf.Variable(n(8, 1))

    def serve(nodes, edges, sizes):
        hidden, (sources, targets) = nodes @ weights, tf.unstack(edges, axis=1)
        count = tf.shape(nodes, tf.int64)[0]
        pairs = tf.concat([tf.gather(hidden, sources), tf.gather(hidden, targets)], 1)
        links = tf.SparseTensor(edges, tf.squeeze(tf.nn.leaky_relu(pairs @ attention)), [count, count])
        hidden = tf.sparse.sparse_dense_matmul(tf.sparse.softmax(tf.sparse.reorder(links)), hidden)
        hidden += tf.math.unsorted_segment_mean(tf.gather(hidden, sources), targets, count)
        graphs = tf.RaggedTensor.from_row_lengths(hidden, sizes)
        return {
            "mean": tf.reduce_mean(graphs, 1),
            "spread": tf.math.reduce_std(graphs, 1),
            "first": graphs[:, :2].to_tensor(),
        }

    save(
        folder,
        serve,
        [Spec([None, 5]), Spec([None, 2], tf.int64), Spec([None], tf.int64)],
        weights,
        attention,
    )
    return [{"nodes": n(5, 5), "edges": i64([[1, 0], [0, 1], [0, 2], [3, 4], [4, 3]]), "sizes": i64([3, 2])}]


def kalman_filter(folder, n):
    drift, sensor = tf.Variable(n(3, 3, dtype="float64") / 3), tf.Variable(n(2, 3, dtype="float64"))

    def serve(readings, interval):
        motion, eye = tf.linalg.expm(drift * interval), tf.eye(3, dtype=tf.float64)

        def step(state, reading):
            mean, spread = (
                tf.linalg.matvec(motion, state[0]),
                motion @ state[1] @ tf.transpose(motion) + 0.1 * eye,
            )
            root = tf.linalg.cholesky(sensor @ spread @ tf.transpose(sensor) + eye[:2, :2])
            gain, surprise = (
                tf.transpose(tf.linalg.cholesky_solve(root, sensor @ spread)),
                reading - tf.linalg.matvec(sensor, mean),
            )
            return (
                mean + tf.linalg.matvec(gain, surprise),
                (eye - gain @ sensor) @ spread,
                tf.reduce_sum(surprise**2),
            )

        means, spreads, errors = tf.scan(step, readings, (eye[0], eye, eye[0, 1]))
        return {
            "means": means,
            "entropy": tf.linalg.logdet(spreads),
            "p": tf.math.igammac(eye[0, 0], errors / 2),
        }

    save(folder, serve, [Spec([None, 2], tf.float64), Spec([], tf.float64)], drift, sensor)
    return [{"readings": n(6, 2, dtype="float64"), "interval": np.array(interval)} for interval in (0.5, 4.0)]


def sampled_mixture_of_experts(folder, n):
    gate, experts, load = (
        tf.Variable(n(6, 3)),
        [tf.Variable(n(6, 9)) for _ in range(3)],
        tf.Variable(i32([0] * 3)),
    )

    def serve(x, seed):
        choice = tf.argmax(x @ gate, 1, tf.int32)
        rows = tf.dynamic_partition(tf.range(tf.shape(x)[0]), choice, 3)
        logits = tf.dynamic_stitch(rows, [tf.gather(x, own) @ expert for own, expert in zip(rows, experts)])
        ordered = tf.sort(logits, direction="DESCENDING")
        is_kept = tf.cumsum(tf.nn.softmax(ordered), -1, exclusive=True) < 0.9
        floor = tf.reduce_min(tf.where(is_kept, ordered, np.inf), -1, keepdims=True)
        token = tf.random.stateless_categorical(tf.where(logits < floor, -np.inf, logits), 1, seed)
        return {"token": token, "load": load.assign_add(tf.math.bincount(choice, minlength=3, maxlength=3))}

    save(folder, serve, [Spec([None, 6]), Spec([2], tf.int32)], gate, experts, load)
    return [{"x": n(count, 6), "seed": i32([count, 1])} for count in (7, 1)]


def name_matcher(folder, n):
    def serve(left, right):
        clean = [
            tf.strings.lower(tf.strings.regex_replace(x, r"[^\pL ]", ""), "utf-8") for x in (left, right)
        ]
        letters = [tf.strings.unicode_split(x, "UTF-8") for x in clean]
        pairs = [tf.strings.ngrams(x, 2, separator="").to_sparse() for x in letters]
        shared, either = (tf.sets.size(combine(*pairs)) for combine in (tf.sets.intersection, tf.sets.union))
        initials = tf.strings.reduce_join(tf.strings.substr(tf.strings.split(clean[0]), 0, 1, "UTF8_CHAR"), 1)
        return {
            "jaccard": shared / either,
            "distance": tf.edit_distance(*(x.to_sparse() for x in letters)),
            "initials": initials,
        }

    save(folder, serve, [Spec([None], tf.string)] * 2)
    return [
        {"left": texts(["Åsa O'Neil", "New York", "x y"]), "right": texts(["asa oneill", "York, New", "zz"])}
    ]
