#!/usr/bin/env python3
"""Time un-jitted operations and the import, beside JAX.

    eager.py murni=.venv/bin/python jax=.venv/bin/python [--only mean,grad]

Exit status 1: a figure is above its limit, which is JAX's time for the import and for small arrays, and twice that for the rest.
"""

import argparse
import subprocess

import measuring
import numpy as np

SMALL = [
    "x + y",
    "x * 2.0",
    "x > y",
    "x % y",
    "x // y",
    "x ** 2",
    "jnp.exp(x)",
    "x @ y",
    "x.T",
    "x.reshape(-1)",
    "x[1]",
    "x[:, 1:3]",
    "x[i]",
    "x.at[1].set(0.0)",
    "x.astype(jnp.int32)",
    "x.sum()",
    "x.max(0)",
    "x.mean()",
    "x.var(-1)",
    "jnp.argmax(x, -1)",
    "jnp.cumsum(x, 0)",
    "jnp.where(x > 0, x, y)",
    "jnp.clip(x, 0, 1)",
    "jnp.concatenate([x, y])",
    "jnp.stack([x, y])",
    "jnp.zeros((8, 8))",
    "jnp.arange(8)",
    "jnp.isclose(x, y)",
    "jnp.logaddexp(x, y)",
    "jnp.tril(x)",
    "jnp.take(x, i, 0)",
    "jnp.sort(x)",
    "jnp.linalg.norm(x)",
    "jnp.einsum('ij,jk->ik', x, y)",
    "jax.nn.relu(x)",
    "jax.nn.softmax(x)",
    "jax.random.split(key)",
    "jax.random.uniform(key, (8,))",
    "jax.random.normal(key, (8,))",
]
LARGE = ["jax.grad(mlp)(layers, batch)", "jax.nn.softmax(million)", "jax.random.normal(key, (1000, 1000))"]


def measure(contender, expressions, seconds):
    jax = measuring.import_jax(contender)
    jnp, rng = jax.numpy, np.random.default_rng(0)

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape, np.float32))

    def mlp(layers, x):
        for weight, bias in layers:
            x = jnp.tanh(x @ weight + bias)
        return (x**2).mean()

    names = {
        "jax": jax,
        "jnp": jnp,
        "x": normal(8, 8),
        "y": normal(8, 8),
        "i": jnp.array([3, 1, 5]),
        "key": jax.random.key(0),
        "mlp": mlp,
        "layers": [(normal(64, 64) / 8, normal(64)) for _ in range(3)],
        "batch": normal(32, 64),
        "million": normal(1000, 1000),
    }
    times = {}
    for expression in expressions:
        call = eval(
            f"lambda: jax.block_until_ready({expression})"
            if expression in LARGE
            else f"lambda: ({expression}).block_until_ready()",
            names,
        )
        for _ in range(1 if expression in LARGE else 100):  # Both frameworks compile what is called often.
            call()
        times[expression] = measuring.median_seconds(call, seconds)
    return times


def import_seconds(python, module):
    program = f"import time; start = time.perf_counter(); import {module}; print(time.perf_counter() - start)"
    return min(float(subprocess.check_output([python, "-c", program])) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measuring.add_contenders(parser)
    parser.add_argument("--only", default="", help="parts of expressions, separated by commas")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each expression and contender")
    options = parser.parse_args()
    pythons = dict(options.contenders)
    if set(pythons) != {"murni", "jax"}:
        parser.error("the contenders are murni and jax")
    chosen = [name for name in [*SMALL, *LARGE, "import"] if any(part in name for part in options.only.split(","))]
    expressions = [name for name in chosen if name != "import"]
    times = {c: measuring.ask(python, __file__, c, expressions, options.seconds) for c, python in pythons.items()}
    for c in pythons if "import" in chosen else ():
        times[c]["import"] = import_seconds(pythons[c], c)
    print("us".ljust(38), "murni".rjust(10), "jax".rjust(10), " of JAX's time")
    over = 0
    for name in chosen:
        ours, theirs = times["murni"][name], times["jax"][name]
        missed = ours > theirs * (2 if name in LARGE else 1)
        over += missed
        print(f"{name:38} {1e6 * ours:10.1f} {1e6 * theirs:10.1f} {ours / theirs:6.2f}", *["over"] * missed)
    print(f"{len(chosen) - over} of {len(chosen)} within their limit")
    return int(over > 0)


if __name__ == "__main__":
    measuring.run(main, measure)
