"""Models of images, video and sound. Each saves itself in a folder, and returns some calls' arguments."""

import keras
import tensorflow as tf
import tf_keras
from tf_keras.src.layers.rnn import legacy_cells as cells

from tests.importers.tensorflow.models.exporting import Spec, first_version, save, save_session, v1
from tests.importers.tensorflow.ops.building import i32, texts

new, old = keras.layers, tf_keras.layers


def encoded_image_classifier(folder, n):
    network = keras.Sequential(
        [
            keras.Input((16, 16, 3)),
            new.Rescaling(1 / 127.5, -1),
            new.SeparableConv2D(8, 3, activation="hard_swish"),
            new.GlobalMaxPooling2D(),
            new.Dense(5, "softmax"),
        ]
    )

    def prepared(data):
        image = tf.io.decode_image(data, channels=3, expand_animations=False)
        return tf.image.resize(tf.image.central_crop(image, 0.875), (16, 16), antialias=True)

    def serve(image_bytes):
        scores, classes = tf.math.top_k(
            network(tf.map_fn(prepared, image_bytes, fn_output_signature=tf.float32)), 2
        )
        return {"scores": scores, "labels": tf.gather(["ant", "bee", "cat", "dog", "eel"], classes)}

    save(folder, serve, [Spec([None], tf.string)], network)
    photo, icon = n.below(256, 40, 30, 3, dtype="uint8"), n.below(256, 20, 25, 4, dtype="uint8")
    return [{"image_bytes": texts([tf.io.encode_jpeg(photo).numpy(), tf.io.encode_png(icon).numpy()])}]


def keyword_spotter(folder, n):
    network = tf_keras.Sequential(
        [
            old.Input((None, 13)),
            old.Conv1D(8, 3, padding="causal", dilation_rate=2),
            old.PReLU(shared_axes=[1]),
            old.SimpleRNN(6, go_backwards=True),
            old.Dense(3),
        ]
    )

    def serve(samples):
        power = tf.abs(tf.signal.stft(samples, 200, 80, pad_end=True)) ** 2
        mel = tf.tensordot(power, tf.signal.linear_to_mel_weight_matrix(20, 129, 8000), 1)
        return {
            "logits": network(
                tf.signal.mfccs_from_log_mel_spectrograms(tf.math.log(mel + 1e-3))[..., :13] / 10
            )
        }

    save(folder, serve, [Spec([None, None])], network)
    return [{"samples": n(2, 1000)}, {"samples": n(1, 333)}]


def segmenter_of_any_size(folder, n):
    image = keras.Input((None, None, 3), name="image")
    fine = new.GroupNormalization(2)(new.Conv2D(4, 3, padding="same", activation="mish")(image))
    coarse = new.Conv2D(8, 3, padding="same", dilation_rate=2, groups=2)(new.MaxPooling2D()(fine))
    up = new.Conv2DTranspose(4, 3, 2, "same")(coarse), new.UpSampling2D(interpolation="bilinear")(coarse)
    logits = new.Conv2D(3, 1)(new.Cropping2D(1)(new.ZeroPadding2D(1)(new.Concatenate()([fine, *up]))))
    keras.Model(image, {"logits": logits, "mask": keras.ops.argmax(logits, -1)}).export(folder, verbose=False)
    return [{"image": n(2, 8, 12, 3)}, {"image": n(1, 6, 4, 3)}]


def anchor_detector(folder, n):
    head = tf_keras.Sequential(
        [old.Input((None, None, 3)), old.Conv2D(8, 3, 4, "same", activation="swish"), old.Conv2D(5, 1)]
    )

    def serve(image):
        pixels = tf.image.resize_with_pad(tf.image.convert_image_dtype(image, tf.float32), 24, 24)
        grid = head(tf.image.per_image_standardization(pixels))
        centres = tf.stack(tf.meshgrid(*[tf.linspace(0.0, 1.0, tf.shape(grid)[1])] * 2, indexing="ij"), -1)
        offsets, sizes, scores = tf.split(grid, [2, 2, 1], -1)
        middle, half = centres + 0.1 * offsets, 0.2 * tf.exp(sizes)
        boxes = tf.reshape(tf.concat([middle - half, middle + half], -1), [tf.shape(image)[0], -1, 4])
        scores = tf.reshape(tf.sigmoid(scores), [tf.shape(image)[0], -1])
        kept, count = tf.image.non_max_suppression_padded(
            boxes, scores, 5, 0.4, 0.3, pad_to_max_output_size=True
        )
        return {"boxes": tf.gather(boxes, kept, batch_dims=1), "count": count}

    save(folder, serve, [Spec([None, None, None, 3], tf.uint8)], head)
    return [{"image": n.below(256, 2, 30, 20, 3, dtype="uint8")}]


def half_precision_vision_transformer(folder, n):
    half = {"dtype": "mixed_float16"}
    image = keras.Input((12, 12, 3), name="image")
    x = new.Dense(16, **half)(new.Reshape((9, 48))(keras.ops.image.extract_patches(image, 4)))
    normal = new.LayerNormalization(**half)(x)
    x = new.Add(**half)([x, new.GroupQueryAttention(4, 4, 2, **half)(normal, normal, use_causal_mask=True)])
    x = new.EinsumDense("abc,cd->abd", (9, 8), "gelu", "d", **half)(new.RMSNormalization(**half)(x))
    keras.Model(image, new.Dense(4, "softmax")(new.GlobalAveragePooling1D()(x))).export(folder, verbose=False)
    return [{"image": n(3, 12, 12, 3)}]


def video_forecaster(folder, n):
    keras.Sequential(
        [
            keras.Input((None, 6, 6, 2), name="frames"),
            new.ConvLSTM2D(3, 3, padding="same", return_sequences=True),
            new.BatchNormalization(),
            new.Conv3D(2, (1, 3, 3), activation="elu"),
            new.AveragePooling3D((1, 2, 2)),
            new.Reshape((-1, 8)),
            new.Bidirectional(new.GRU(4), merge_mode="ave"),
            new.UnitNormalization(),
        ]
    ).export(folder, verbose=False)
    return [{"frames": n(2, 3, 6, 6, 2)}, {"frames": n(1, 5, 6, 6, 2)}]


def saliency_map(folder, n):
    network = tf_keras.Sequential(
        [
            old.Input((10, 10, 3)),
            old.Conv2D(4, 3),
            old.BatchNormalization(),
            old.ReLU(),
            old.MaxPooling2D(),
            old.Conv2D(4, 3, activation="tanh"),
            old.Flatten(),
            old.Dense(3, "sigmoid"),
        ]
    )

    def serve(image):
        with tf.GradientTape() as tape:
            tape.watch(image)
            best = tf.reduce_max(network(image), axis=1)
        return {"score": best, "saliency": tf.norm(tape.gradient(best, image), axis=-1)}

    save(folder, serve, [Spec([None, 10, 10, 3])], network)
    return [{"image": n(2, 10, 10, 3)}]


def handwriting_reader(folder, n):
    with first_version() as session:
        strokes, lengths = v1.placeholder(tf.float32, [None, None, 4]), v1.placeholder(tf.int32, [None])
        both, _ = v1.nn.bidirectional_dynamic_rnn(
            cells.LSTMCell(5, use_peepholes=True), cells.GRUCell(5), strokes, lengths, dtype=tf.float32
        )
        logits = tf.einsum(
            "btc,cd->tbd", tf.concat(both, 2), v1.get_variable("out", initializer=5 * n(10, 6))
        )
        (best,), likelihood = tf.nn.ctc_beam_search_decoder(logits, lengths, beam_width=8)
        outputs = {"labels": tf.sparse.to_dense(best, -1), "likelihood": likelihood}
        save_session(folder, session, {"strokes": strokes, "lengths": lengths}, outputs)
    return [{"strokes": n(3, 9, 4), "lengths": i32([9, 4, 6])}]
