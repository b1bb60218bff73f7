"""Train a flax.linen CNN with batch norm and dropout."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from flax import serialization
from flax.training import train_state
from timing import timed

rng = np.random.default_rng(0)
labels = rng.integers(0, 4, 64)
images = (rng.normal(size=(4, 16, 16, 1))[labels] + rng.normal(size=(64, 16, 16, 1))).astype("float32")


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for width in (16, 32):
            x = nn.Conv(width, (3, 3), use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not train, momentum=0.8)(x)
            x = nn.avg_pool(nn.gelu(x), (2, 2), (2, 2))
        x = nn.Dropout(0.2, deterministic=not train)(x.reshape(len(x), -1))
        return nn.Dense(4)(x)


class State(train_state.TrainState):
    batch_stats: dict


@jax.jit
def step(state, x, y, key):
    def loss(params):
        logits, new = state.apply_fn(
            {"params": params, "batch_stats": state.batch_stats},
            x,
            True,
            mutable=["batch_stats"],
            rngs={"dropout": jax.random.fold_in(key, state.step)},
        )
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), new

    (value, new), grads = jax.value_and_grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=grads, batch_stats=new["batch_stats"]), value


model, key = CNN(), jax.random.key(0)
variables = timed("init", lambda: model.init(key, images, False), repeat=1)
state = State.create(apply_fn=model.apply, tx=optax.sgd(0.01, 0.9), **variables)
first = timed("step", step, state, images, labels, key)[1]
for _ in range(10):
    state, last = step(state, images, labels, key)
state = serialization.from_bytes(state, serialization.to_bytes(state))
logits = model.apply({"params": state.params, "batch_stats": state.batch_stats}, images, False)
print(json.dumps({"first": float(first), "last": float(last), "logits": float(jnp.abs(logits).mean())}))
