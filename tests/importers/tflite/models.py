"""Whole models for TensorFlow's converter. Each gives a module, and some calls' arguments by signature."""

import numpy as np
import tensorflow as tf
import tf_keras as keras

layers, Spec = keras.layers, tf.TensorSpec
random = np.random.default_rng(5)


def normal(*shape):
    return random.standard_normal(shape).astype("float32")


def ids(high, *shape):
    return random.integers(0, high, shape, dtype="int32")


def _served(function, specs, calls, *state):
    module = tf.Module()
    module.state, module.serving_default = state, tf.function(function, input_signature=specs)
    return module, {"serving_default": calls}


def _network(network, specs, calls):
    """Batch norms take the statistics of a sample, so that the signal survives the random weights."""
    for layer in network.submodules:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    network(calls[0]["x"], training=True)
    return _served(lambda x: {"y": network(x)}, specs, calls, network)


def _on_floats(network, *shape, batches=(4, 1)):
    batch = batches[0] if len(set(batches)) == 1 else None
    return _network(network, [Spec([batch, *shape])], [{"x": normal(count, *shape)} for count in batches])


def _application(make, size=64, **options):
    network = make(
        input_shape=(size, size, 3), weights=None, classes=10, classifier_activation=None, **options
    )
    return _on_floats(network, size, size, 3)


def mobilenet_v2():
    return _application(keras.applications.MobileNetV2, alpha=0.35)


def mobilenet_v3():
    return _application(keras.applications.MobileNetV3Small, include_preprocessing=False)


def unet():
    x = keras.Input((None, None, 2))
    skip = layers.LeakyReLU()(layers.Conv2D(4, 3, padding="same")(x))
    deep = layers.SeparableConv2D(8, 3, strides=2, padding="same", activation="swish")(skip)
    up = [layers.Conv2DTranspose(4, 3, 2, "same")(deep), layers.UpSampling2D(interpolation="bilinear")(deep)]
    network = keras.Model(x, layers.Conv2D(3, 1)(layers.Concatenate()([skip, *up])))
    return _network(
        network, [Spec([None, None, None, 2])], [{"x": normal(1, 8, 8, 2)}, {"x": normal(2, 6, 10, 2)}]
    )


def transformer():
    x = keras.Input((None,), dtype="int32")
    h = layers.Embedding(100, 32)(x)
    h = layers.LayerNormalization()(h + layers.MultiHeadAttention(4, 8)(h, h, use_causal_mask=True))
    h = layers.LayerNormalization()(h + layers.Dense(32)(layers.Dense(64, "gelu")(h)))
    network = keras.Model(x, layers.Dense(3)(layers.GlobalAveragePooling1D()(h)))
    return _network(network, [Spec([None, None], "int32")], [{"x": ids(100, 1, 5)}, {"x": ids(100, 3, 9)}])


def temporal_convolutions():
    stack = [layers.Conv1D(8, 3, padding="causal", dilation_rate=2**at, activation="relu") for at in range(3)]
    network = keras.Sequential(
        [*stack, layers.AveragePooling1D(), layers.PReLU(), layers.Flatten(), layers.Dense(2)]
    )
    return _on_floats(network, 16, 3)


def fused_lstm():
    # LiteRT mishandles an integer cell that stays below a half, so a bias keeps the second one large.
    second = layers.LSTM(8, bias_initializer="ones")
    network = keras.Sequential([layers.LSTM(40, return_sequences=True), second, layers.Dense(2)])
    return _on_floats(network, 6, 30, batches=(1, 1))


def gru_loop():
    return _on_floats(
        keras.Sequential([layers.Bidirectional(layers.GRU(6, return_sequences=True))]), 5, 3, batches=(2, 2)
    )


def lstm_of_any_batch():
    return _on_floats(keras.Sequential([layers.Bidirectional(layers.LSTM(6, return_sequences=True))]), 5, 3)


def video():
    parts = [layers.Conv3D(4, 2, activation="elu"), layers.TimeDistributed(layers.GlobalMaxPooling2D())]
    return _on_floats(keras.Sequential([*parts, layers.Softmax()]), 3, 5, 5, 2)


def spectrogram():
    bands = tf.signal.linear_to_mel_weight_matrix(8, 33, 8000).numpy()

    def features(x):
        return {"y": tf.math.log(tf.abs(tf.signal.stft(x, 48, 16, 64)) @ bands + 1e-3)}

    return _served(features, [Spec([None, 400])], [{"x": normal(2, 400)}])


def detector():
    anchors = np.abs(normal(30, 4)).cumsum(1)

    def detect(x):
        boxes, scores = anchors + 0.1 * x[:, :4], tf.sigmoid(x[:, 4])
        kept, count = tf.image.non_max_suppression_padded(
            boxes, scores, 5, 0.3, 0.4, pad_to_max_output_size=True
        )
        return {"boxes": tf.gather(boxes, kept[:count]), "strong": tf.boolean_mask(scores, scores > 0.7)}

    return _served(detect, [Spec([30, 5])], [{"x": normal(30, 5)} for _ in range(2)])


def greedy_decoder():
    table, head = normal(20, 8), normal(8, 20)

    def decode(x):
        tokens, state = x, tf.zeros([8])
        while tf.size(tokens) < 9 and tokens[-1] != 3:
            tf.autograph.experimental.set_loop_options(shape_invariants=[(tokens, tf.TensorShape([None]))])
            state = tf.tanh(state + tf.gather(table, tokens[-1]))
            if tf.reduce_sum(state) > 0:
                state = -state
            tokens = tf.concat([tokens, tf.argmax(state[None] @ head, 1, "int32")], 0)
        return {"y": tokens}

    return _served(decode, [Spec([None], "int32")], [{"x": np.int32([1, 2])}, {"x": np.int32([3])}])


def recommender():
    users, items = tf.Variable(normal(50, 32)), tf.Variable(normal(200, 32))

    def recommend(x):
        taste = tf.math.l2_normalize(tf.reduce_mean(tf.nn.embedding_lookup(users, x), 1), -1)
        return dict(zip(("scores", "items"), tf.math.top_k(tf.matmul(taste, items, transpose_b=True), 4)))

    return _served(recommend, [Spec([None, 3], "int32")], [{"x": ids(50, 2, 3)}], users, items)


def vocabulary():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], np.int64([1, 2])), 0)
    calls = [{"x": np.array([b"b", b"z", b"a"], object)}]
    return _served(lambda x: {"y": tf.one_hot(table.lookup(x), 3)}, [Spec([None], "string")], calls, table)


def running_statistics():
    total, count = tf.Variable(tf.zeros(3)), tf.Variable(0)

    def observe(x):
        for row in x:
            total.assign_add(row)
            count.assign_add(1)
        return {"count": count.read_value()}

    module, calls = _served(
        observe, [Spec([None, 3])], [{"x": normal(2, 3)}, {"x": normal(3, 3)}], total, count
    )
    module.centre = tf.function(
        lambda x: {"y": x - total / tf.cast(count, "float32")}, input_signature=[Spec([3])]
    )
    return module, {**calls, "centre": [{"x": normal(3)}]}


def any_rank():
    def scaled(x, factor):
        return {"y": tf.nn.relu(x) * factor, "total": tf.reduce_sum(x)}

    calls = [{"x": normal(*shape), "factor": np.float32(2)} for shape in [(2, 3), (4,)]]
    return _served(scaled, [Spec(None), Spec([])], calls)
