"""Keras 3 models on the JAX backend, through `model.export`."""

import keras
from keras import layers

from tests.importers.stablehlo.models.exporting import floats, ids


def built(inputs, output):
    """Biases and statistics start as zeros and ones, which would hide a mistake."""
    model = keras.Model(inputs, output)
    model.set_weights(
        [floats(*x.shape, scale=0.3) + (x.ndim == 1 and x.min() == 1) for x in model.get_weights()]
    )
    return model


def saved(folder, model, calls):
    model.export(folder, verbose=False)
    arguments = (list(call.values()) if len(call) > 1 else next(iter(call.values())) for call in calls)
    return [(call, {"output_0": model(given)}) for call, given in zip(calls, arguments)]


def translator(folder):
    """Self, causal, cross and grouped attention, with padding masks."""
    source, target = (
        keras.Input((6,), dtype="int32", name="source"),
        keras.Input((5,), dtype="int32", name="target"),
    )
    x, y = layers.Embedding(9, 8, mask_zero=True)(source), layers.Embedding(9, 8)(target)
    x = layers.LayerNormalization()(layers.Add()([x, layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x)]))
    y = layers.LayerNormalization()(y + layers.GroupQueryAttention(4, 4, 2)(y, y, use_causal_mask=True))
    y = layers.MultiHeadAttention(2, 4)(y, x) + layers.AdditiveAttention()([y, x])
    model = built([source, target], layers.Dense(9, "softmax")(layers.Dense(16, "gelu")(y)))
    return saved(folder, model, [{"source": ids(4, rows, 6), "target": ids(9, rows, 5)} for rows in (3, 1)])


def recurrent_classifier(folder):
    """Masked recurrent layers over any number of steps."""
    words = keras.Input((None,), dtype="int32", name="words")
    x = layers.Bidirectional(layers.LSTM(5, return_sequences=True))(
        layers.Embedding(4, 6, mask_zero=True)(words)
    )
    x = layers.GRU(4, return_sequences=True)(layers.Dropout(0.5)(x))
    model = built(words, layers.Dense(3, "softmax")(layers.SimpleRNN(4, go_backwards=True)(x)))
    return saved(folder, model, [{"words": ids(4, *shape)} for shape in ((3, 7), (1, 2))])


def segmenter(folder):
    image = keras.Input((12, 16, 3), name="image")
    skip = layers.BatchNormalization()(
        layers.SeparableConv2D(4, 3, padding="same")(layers.Rescaling(0.5, -1)(image))
    )
    x = layers.DepthwiseConv2D(3, 2, "same", 2, activation="relu6")(layers.MaxPooling2D()(skip))
    x = layers.Conv2DTranspose(4, 3, 2, "same", activation="mish")(x)
    x = layers.Cropping2D(((1, 0), (0, 1)))(layers.Conv2DTranspose(4, 3, 2)(x))
    pooled = layers.UpSampling2D(4, interpolation="bilinear")(layers.AveragePooling2D(4)(skip))
    model = built(image, layers.Conv2D(3, 1, activation="softmax")(layers.Concatenate()([x, skip, pooled])))
    return saved(folder, model, [{"image": floats(rows, 12, 16, 3)} for rows in (2, 1)])


def video_forecaster(folder):
    frames = keras.Input((4, 6, 6, 2), name="frames")
    x = layers.TimeDistributed(layers.Conv2D(3, 3, padding="same"))(frames)
    x = layers.Conv3DTranspose(2, 2, (1, 2, 2))(layers.ConvLSTM2D(3, 3, return_sequences=True)(x))
    x = layers.Reshape((5, -1))(layers.MaxPooling3D((1, 4, 4))(x))
    x = layers.Conv1DTranspose(3, 3, 2)(layers.Conv1D(4, 2, padding="causal", dilation_rate=2)(x))
    return saved(
        folder,
        built(frames, layers.GlobalAveragePooling1D()(x)),
        [{"frames": floats(rows, 4, 6, 6, 2)} for rows in (2, 1)],
    )


def quantised_ranker(folder):
    """Preprocessing layers, and weights that Keras has quantised to bytes."""
    numbers, items = keras.Input((5,), name="numbers"), keras.Input((3,), dtype="int32", name="items")
    features = [
        layers.Normalization(mean=0.5, variance=2.0)(numbers),
        layers.CategoryEncoding(7, "count")(items),
        layers.Flatten()(layers.Embedding(7, 4)(items)),
    ]
    x = layers.PReLU()(layers.Dense(8)(layers.Concatenate()(features)))
    x = layers.EinsumDense("ab,bcd->acd", (2, 3), bias_axes="d")(layers.UnitNormalization()(x))
    model = built([numbers, items], layers.Dense(1, "sigmoid")(layers.Dot(2)([x, x])))
    model.quantize("int8")
    return saved(folder, model, [{"numbers": floats(rows, 5), "items": ids(7, rows, 3)} for rows in (4, 1)])
