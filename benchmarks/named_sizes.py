#!/usr/bin/env python3
"""What `jit(shapes=)` saves and costs.

    named_sizes.py [--parts calls,epochs] [--only NAME,...]

`calls` gives the batch of each workload that has one a name and an awkward size, and calls that function in turn with
the one that is compiled for the exact size. `epochs` trains a recurrent tagger and a transformer on batches of 40
lengths from 10 to 200: with named sizes, without, and in PyTorch. Each has a process of its own and an empty cache.
"""

import argparse
import collections
import os
import statistics
import sys
import time
import warnings

import numpy as np
from measuring import ask, import_jax, run, seconds_of

# For each workload: the spec of each argument, and sizes of its batch. Those that fix theirs in their code are left out.
ADAM = (None,) * 3
BATCHES = {
    "gpt_train": ((*ADAM, "b, _"), (5, 9)),
    "resnet_train": ((*ADAM, "b, ...", "b"), (19, 37)),
    "mlp_train": ((*ADAM, "b, _", "b"), (19, 37)),
    "lstm_train": ((*ADAM, "b, ...", None), (75, 141)),
    "hmc": (("b, _", "b", None), (291, 551)),
    "private_grads": ((None, "b, _", "b"), (75, 141)),
    "gnn_train": ((*ADAM, None, "b", "b", None), (70_001, 110_003)),
    "nbody": (("b, _",), (1187, 2251)),
    "pinn": ((*ADAM, "b, _"), (297, 563)),
    "mamba_train": ((*ADAM, "b, _"), (3, 5)),
    "diffusion_train": ((*ADAM, "b, ...", None), (3, 5)),
    "moe_train": ((*ADAM, "b, ...", "b, _"), (5, 9)),
    "ctc_align": (("b, ...", "b, _", "b", "b"), (19, 37)),
    "gauss_newton": ((None, "b, _", None), (297, 563)),
}
LENGTHS = np.random.default_rng(0).permutation(np.linspace(10, 200, 40).astype(int)).tolist()
BATCH, WORDS, TAGS, WIDTH, HEADS, LAYERS = 16, 2000, 17, 128, 4, 2


def call_costs(jax, workload, seconds):
    """For each size, a call's time as a multiple of that of the exact compilation."""
    (step, args), (specs, sizes) = workload(), BATCHES[workload.__name__]
    for size in sizes:
        given = [x if spec is None else x[np.arange(size) % len(x)] + 0 for x, spec in zip(args, specs, strict=True)]
        exact, named, ratios = jax.jit(step), jax.jit(step, shapes=specs), []
        for ours, theirs in zip(*(jax.tree.leaves(compiled(*given)) for compiled in (named, exact))):
            assert np.linalg.norm(np.ravel(ours - theirs)) <= 2e-2 * np.linalg.norm(np.ravel(theirs)) + 1e-3
        end = time.perf_counter() + seconds
        while len(ratios) < 4 or time.perf_counter() < end:
            times = [seconds_of(lambda own=own, given=given: own(*given)) for own in (exact, named, named, exact)]
            ratios.append((times[1] + times[2]) / (times[0] + times[3]))
        yield size, statistics.median(ratios)


def calls(options):
    jax, costs = import_jax("murni"), []
    import open_set
    import second_set

    for workload in (*open_set.WORKLOADS, *second_set.WORKLOADS):
        if workload.__name__ in BATCHES and workload.__name__ in (options.only or BATCHES):
            found = dict(call_costs(jax, workload, options.seconds))
            costs += found.values()
            print(f"{workload.__name__:20}", *(f"{n:>8}: {cost:.2f}" for n, cost in found.items()), flush=True)
    print(f"geometric mean {statistics.geometric_mean(costs):.2f}, worst {max(costs):.2f}")


def murni_step(model_name, is_named):
    import murni
    import murni.numpy as jnp
    from murni import lax, nn, optim

    keys = iter(murni.random.split(murni.random.key(0), 32))

    def dense(n_in, n_out):
        return murni.random.normal(next(keys), (n_in, n_out)) * n_in**-0.5, jnp.zeros(n_out)

    def apply(layer, x):
        return x @ layer[0] + layer[1]

    def lstm(layers, x, reverse):
        def cell(state, gates):
            i, f, g, o = jnp.split(gates + apply(layers[1], state[0]), 4, -1)
            c = nn.sigmoid(f) * state[1] + nn.sigmoid(i) * jnp.tanh(g)
            return (h := nn.sigmoid(o) * jnp.tanh(c), c), h

        start = jnp.zeros((x.shape[1], WIDTH))
        return lax.scan(cell, (start, start), apply(layers[0], x), reverse=reverse)[1]

    def tagger(layers, x):
        return jnp.concatenate([lstm(own, x.swapaxes(0, 1), n == 1) for n, own in enumerate(layers)], -1).swapaxes(0, 1)

    def transformer(layers, x):
        x = x + layers[0][0][: x.shape[1]]
        for qkv, out, up, down in layers[1:]:
            q, k, v = jnp.unstack(apply(qkv, nn.standardize(x)).reshape(*x.shape[:2], 3, HEADS, -1), axis=2)
            x = x + apply(out, nn.dot_product_attention(q, k, v).reshape(x.shape))
            x = x + apply(down, nn.relu(apply(up, nn.standardize(x))))
        return x

    if model_name == "tagger":
        body, layers, width = tagger, [[dense(WIDTH, 4 * WIDTH) for _ in "xh"] for _ in "fb"], 2 * WIDTH
    else:
        sizes = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
        body, layers, width = (
            transformer,
            [dense(256, WIDTH), *([dense(*n) for n in sizes] for _ in range(LAYERS))],
            WIDTH,
        )
    params, adam, traces = (dense(WORDS, WIDTH)[0], layers, dense(width, TAGS)), optim.adam(1e-3), []

    def loss(params, words, tags):
        logits = apply(params[2], body(params[1], params[0][words]))
        return -jnp.take_along_axis(nn.log_softmax(logits), tags[..., None], -1).mean()

    def train(params, moments, words, tags):
        traces.append(None)
        value, gradients = murni.value_and_grad(loss)(params, words, tags)
        updates, moments = adam.update(gradients, moments)
        return optim.apply_updates(params, updates), moments, value

    compiled, state = (
        murni.jit(train, shapes=(None, None, "b, n", "b, n") if is_named else None),
        [params, adam.init(params)],
    )

    def step(words, tags):
        *state[:], value = compiled(*state, words, tags)
        return value

    return step, traces


def torch_step(model_name):
    import torch
    from torch import nn

    embedding, positions = nn.Embedding(WORDS, WIDTH), nn.Parameter(torch.zeros(256, WIDTH))
    if model_name == "tagger":
        body, head = nn.LSTM(WIDTH, WIDTH, batch_first=True, bidirectional=True), nn.Linear(2 * WIDTH, TAGS)
    else:
        layer = {"dropout": 0, "batch_first": True, "norm_first": True}
        body = nn.Sequential(*(nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, **layer) for _ in range(LAYERS)))
        head = nn.Linear(WIDTH, TAGS)
    adam = torch.optim.Adam([positions, *nn.ModuleList([embedding, body, head]).parameters()], fused=True)

    def step(words, tags):
        x = embedding(torch.from_numpy(words))
        x = body(x)[0] if model_name == "tagger" else body(x + positions[: x.shape[1]])
        adam.zero_grad()
        nn.functional.cross_entropy(head(x).flatten(0, 1), torch.from_numpy(tags).long().flatten()).backward()
        adam.step()

    return step, []


def measure(contender, model_name, count):
    """The seconds of each epoch, and the number of traces."""
    os.environ["MURNI_CACHE_DIR"] = ""
    warnings.filterwarnings("ignore", "jit.* has compiled")
    step, traces = torch_step(model_name) if contender == "torch" else murni_step(model_name, contender == "named")
    rng = np.random.default_rng(1)
    batches = [[rng.integers(0, top, (BATCH, n), np.int32) for top in (WORDS, TAGS)] for n in LENGTHS]
    return [seconds_of(lambda: [step(*batch) for batch in batches]) for _ in range(count)], len(traces)


def epochs(options):
    print(f"{'seconds':24}{'first':>8}{'later':>8}{'ten':>8}{'traces':>8}")
    for model_name in options.only or ("tagger", "transformer"):
        runs = collections.defaultdict(list)
        for contender in ("named", "exact", "torch", *("named", "torch") * (options.rounds - 1)):
            runs[contender].append(ask(sys.executable, __file__, contender, model_name, 10))
        for contender, found in runs.items():
            times, traces = min(found, key=lambda own: sum(own[0]))
            figures = (times[0], statistics.median(times[1:]), sum(times))
            print(f"{model_name:12}{contender:12}", *(f"{x:7.2f}" for x in figures), f"{traces:7}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    listed = {"type": lambda text: text.split(","), "metavar": "NAME,..."}
    parser.add_argument("--parts", default=["calls", "epochs"], **listed)
    parser.add_argument("--only", **listed)
    parser.add_argument("--seconds", type=float, default=1, help="for each size of a workload")
    parser.add_argument(
        "--rounds", type=int, default=2, help="of ten epochs with names and in PyTorch; the best counts"
    )
    options = parser.parse_args()
    for part in options.parts:
        {"calls": calls, "epochs": epochs}[part](options)


if __name__ == "__main__":
    run(main, measure)
