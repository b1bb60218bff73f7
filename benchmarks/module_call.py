"""The cost of a training step on a Module of 100 arrays, on a plain list of them, and under equinox.filter_jit on JAX.

The arrays are small, so that the cost of the call shows. Each figure is the best of many interleaved rounds.
"""

import argparse
import time

import numpy as np

LAYERS = 50


def stepper(jit, value_and_grad, optim, apply_updates, forward, model, x):
    """A function that makes one Adam step, and gives the loss."""
    optimizer = optim.adam(1e-3)

    @jit
    def step(model, state, x):
        loss, gradients = value_and_grad(lambda model: (forward(model, x) ** 2).mean())(model)
        updates, state = optimizer.update(gradients, state)
        return apply_updates(model, updates), state, loss

    carried = [model, optimizer.init(model)]

    def advance():
        carried[0], carried[1], loss = step(carried[0], carried[1], x)
        return float(loss)

    return advance


def on_module(library, module, linear, width):
    """The function from a model and a batch to its outputs, and the model."""

    class Model(module):
        layers: list

        def __call__(self, x):
            for layer in self.layers:
                x = x + library.numpy.tanh(layer(x))
            return x

    keys = library.random.split(library.random.key(0), LAYERS)
    return (lambda model, x: library.vmap(model)(x)), Model([linear(width, width, key=key) for key in keys])


def contenders(width, batch):
    import equinox
    import jax
    import optax

    import murni
    from murni import nn, optim

    def on_list(arrays, x):
        def one(x):
            for weight, bias in zip(arrays[::2], arrays[1::2]):
                x = x + murni.numpy.tanh(weight @ x + bias)
            return x

        return murni.vmap(one)(x)

    x = np.random.default_rng(0).normal(size=(batch, width)).astype(np.float32)
    ours = murni.jit, murni.value_and_grad, optim, optim.apply_updates
    theirs = equinox.filter_jit, equinox.filter_value_and_grad, optax, equinox.apply_updates
    forward, model = on_module(murni, nn.Module, nn.Linear, width)
    return {
        "Murni, list": stepper(*ours, on_list, murni.tree.leaves(model), murni.numpy.asarray(x)),
        "Murni, Module": stepper(*ours, forward, model, murni.numpy.asarray(x)),
        "JAX, equinox.filter_jit": stepper(
            *theirs, *on_module(jax, equinox.Module, equinox.nn.Linear, width), jax.numpy.asarray(x)
        ),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    steps = contenders(options.width, options.batch)
    losses = [[advance() for _ in range(3)] for advance in steps.values()]
    np.testing.assert_allclose(losses, [losses[-1]] * len(losses), rtol=1e-3)
    best = dict.fromkeys(steps, np.inf)
    for _ in range(options.rounds):
        for name, advance in steps.items():
            start = time.perf_counter()
            for _ in range(20):
                advance()
            best[name] = min(best[name], (time.perf_counter() - start) / 20)
    for name, seconds in best.items():
        print(f"{name:24} {seconds * 1e6:8.0f} us a step {seconds / best['Murni, list']:6.2f} x the list")


if __name__ == "__main__":
    main()
