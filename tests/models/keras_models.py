"""Check Keras models with seeded weights, as tf2onnx converts them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf2onnx
from folders import Case, main, noise
from keras import layers


def converted(forward: Callable[[Any], Any], shape: list[int | None], *calls: np.ndarray) -> Case:
    signature = [tf.TensorSpec(shape, calls[0].dtype, name="x")]
    function = tf.function(forward, input_signature=signature)
    model, _ = tf2onnx.convert.from_function(function, signature, opset=18)
    return Case(model, [{"x": x} for x in calls])


def calibrated(network: Any, example: np.ndarray) -> Any:
    """Untrained batch norms let the signal fade to nothing, so give them one batch's statistics."""
    for layer in network.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    network(example, training=True)
    return network


def mobilenet() -> Case:
    network = keras.applications.MobileNetV3Small(weights=None, include_top=False)
    calls = [noise(*size, 3) * 60 + 128 for size in [(2, 96, 128), (1, 115, 77)]]
    return converted(calibrated(network, calls[0]), [None, None, None, 3], *calls)


def u_net() -> Case:
    x = keras.Input((None, None, 3))
    near = layers.SeparableConv2D(16, 3, padding="same", activation="elu")(x)
    far = layers.Conv2D(32, 3, padding="same", dilation_rate=2)(layers.MaxPool2D()(near))
    far = layers.GroupNormalization(4)(far)
    learned = layers.Conv2DTranspose(8, 3, 2, padding="same")(far)
    joined = layers.Concatenate()(
        [near, learned, layers.UpSampling2D(2, interpolation="bilinear")(far)]
    )
    network = keras.Model(x, layers.Conv2D(5, 1, activation="softmax")(joined))
    return converted(network, [None, None, None, 3], noise(2, 32, 48, 3), noise(1, 18, 10, 3))


def text() -> Case:
    x = keras.Input((None,), dtype="int32")
    words = layers.Embedding(100, 32, mask_zero=True)(x)
    read = layers.Bidirectional(layers.LSTM(16, return_sequences=True))(words)
    mixed = layers.LayerNormalization()(layers.MultiHeadAttention(2, 16)(read, read) + read)
    network = keras.Model(x, layers.Dense(4)(layers.GRU(24)(mixed)))
    ids: np.ndarray = np.arange(1, 34, dtype=np.int32).reshape(3, 11)
    return converted(network, [None, None], ids * (ids % 11 < [[11], [7], [3]]), ids[:1, :4])


def detections() -> Case:
    def forward(x: Any) -> Any:
        confident = tf.boolean_mask(x, x[:, 4] > 0)
        boxes = tf.concat([confident[:, :2], confident[:, :2] + tf.abs(confident[:, 2:4]) + 1], 1)
        kept = tf.image.non_max_suppression(boxes, confident[:, 4], 20, 0.3)
        return tf.gather(boxes, kept), tf.map_fn(tf.cumsum, tf.gather(confident, kept))

    return converted(forward, [None, 5], noise(200, 5), noise(7, 5))


def seeded(recipe: Callable[[], Case]) -> Case:
    keras.utils.set_random_seed(0)
    return recipe()


if __name__ == "__main__":
    recipes = mobilenet, u_net, text, detections
    main(__doc__, {f"keras_{recipe.__name__}": partial(seeded, recipe) for recipe in recipes})
