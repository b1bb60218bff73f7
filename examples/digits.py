"""Train a convolutional net with batch norm and dropout on scikit-learn's 1,797 handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits

import murni
import murni.numpy as jnp
from murni import data, nn, optim, random

EPOCHS = 12


def convolutional_net(key):
    keys = random.split(key, 3)
    return nn.Sequential(
        [
            nn.Conv2d(1, 16, 3, padding=1, use_bias=False, key=keys[0]),
            nn.BatchNorm(16, axis_name="batch"),
            nn.relu,
            nn.Conv2d(16, 32, 3, padding=1, use_bias=False, key=keys[1]),
            nn.BatchNorm(32, axis_name="batch"),
            nn.relu,
            nn.MaxPool2d(2, stride=2),
            jnp.ravel,
            nn.Dropout(0.2),
            nn.Linear(32 * 4 * 4, 10, key=keys[2]),
        ]
    )


def loss(model, state, images, labels, key):
    batched = murni.vmap(lambda image, key: model(image, state, key=key), out_axes=(0, None), axis_name="batch")
    logits, state = batched(images, random.split(key, len(images)))
    return optim.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state


@murni.jit
def predict(model, state, images):
    model = nn.inference_mode(model)
    return murni.vmap(lambda image: model(image, state)[0].argmax())(images)


def main():
    digits = load_digits()
    images, labels = (digits.images[:, None] / 16).astype(np.float32), digits.target
    split_key, model_key, batch_key, dropout_key = random.split(random.key(0), 4)
    test, training = np.split(np.asarray(random.permutation(split_key, len(images))), [len(images) // 5])
    batches = data.Batches((images[training], labels[training]), 32, key=batch_key)

    model, state = nn.init_state(convolutional_net(model_key))
    optimizer = optim.adamw(optim.cosine_decay_schedule(5e-3, EPOCHS * len(batches)))
    optimizer_state = optimizer.init(model)

    @murni.jit
    def step(model, state, optimizer_state, batch, number):
        key = random.fold_in(dropout_key, number)
        (value, state), gradients = murni.value_and_grad(loss, has_aux=True)(model, state, *batch, key)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state, model)
        return optim.apply_updates(model, updates), state, optimizer_state, value

    for number, batch in enumerate(batches.steps(stop=EPOCHS * len(batches)), 1):
        model, state, optimizer_state, value = step(model, state, optimizer_state, batch, number)
        if number % len(batches) == 0:
            print(f"epoch {number // len(batches)} loss {value:.4f}")
    print(f"test accuracy {(predict(model, state, images[test]) == labels[test]).mean():.4f} on {len(test)} digits")


if __name__ == "__main__":
    main()
