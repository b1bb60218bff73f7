"""Fit, evaluate, save and reload a Keras 3 CNN with an LSTM on the JAX back end."""

import json
import os
import tempfile

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np
from timing import timed

rng = np.random.default_rng(0)
labels = rng.integers(0, 4, 64)
images = (rng.normal(size=(4, 16, 16, 1))[labels] + rng.normal(size=(64, 16, 16, 1))).astype("float32")
keras.utils.set_random_seed(0)
L = keras.layers
model = keras.Sequential(
    [
        keras.Input((16, 16, 1)),
        L.Conv2D(8, 3, padding="same", use_bias=False),
        L.BatchNormalization(momentum=0.8),
        L.Activation("gelu"),
        L.MaxPooling2D(),
        L.Reshape((8, 64)),
        L.LSTM(32),
        L.Dropout(0.1),
        L.Dense(4),
    ]
)
model.compile(keras.optimizers.SGD(0.05, 0.9), keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
history = timed("fit", lambda: model.fit(images, labels, 32, 1, verbose=0, shuffle=False).history, repeat=3)
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model.keras")
    model = keras.saving.load_model(f"{folder}/model.keras")
loss = model.evaluate(images, labels, verbose=0)[0]
logits = model.predict(images, verbose=0)
print(json.dumps({"train": history["loss"][-1], "eval": loss, "logits": float(np.abs(logits).mean())}))
