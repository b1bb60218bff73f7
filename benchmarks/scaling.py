#!/usr/bin/env python3
"""How compile time, step time and memory grow, what the disk cache saves, and what a crowded machine costs.

    scaling.py murni=.venv/bin/python jax=.venv/bin/python [--parts growth,edit,cache,...] [--only hmc,heat]

growth: the first call of ever longer programs, with an empty cache.
edit: the first call of a 24-layer transformer, with an empty cache and then with one layer's activation changed.
cores: a step on one thread and on all, beside what `murni.explain` estimates that 16 and 64 cores could gain.
cache: the first call of the open set's workloads in a later process, against JAX's first call.
crowding: Murni's step beside a busy process, and with more threads than cores.
tenfold: Murni's step and peak memory on the second set, with the work multiplied by ten.
"""

import argparse
import contextlib
import functools
import importlib
import io
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import measuring
import numpy as np
from race import memory_mb


def workloads(file):
    listed = Path(__file__).with_name(file).read_text().rpartition("WORKLOADS = [")[2].partition("]")[0]
    return listed.replace(",", " ").split()


def layers(jax, open_set, count):
    """The gradient of unrolled residual layers with normalisation."""
    rng = np.random.default_rng(0)

    def loss(blocks, x):
        for gain, mlp in blocks:
            x = x + open_set.apply_mlp(mlp, open_set.layer_norm(x, gain), jax.nn.gelu)
        return (x**2).mean()

    blocks = [(jax.numpy.ones(64), open_set.mlp(rng, 64, 128, 64)) for _ in range(count)]
    return jax.value_and_grad(loss), (blocks, open_set.normal(rng, 32, 64))


def operations(jax, open_set, count):
    """One chain of elementwise operations whose constants all differ."""

    def chain(x):
        for i in range(count // 4):
            x = jax.numpy.tanh(x * (1 + i / count) + 0.1) - x
        return x

    return chain, (open_set.normal(np.random.default_rng(0), 256),)


def transformer(jax, open_set, spelling, edited):
    """`spelling` says whether its layers are plain, jitted or checkpointed, and whether it is differentiated."""
    rng, jnp = np.random.default_rng(0), jax.numpy

    def layer(p, x, activation):
        qkv = open_set.apply_mlp([p["qkv"]], open_set.layer_norm(x, p["g1"])).reshape(4, 64, 3, 4, 32)
        scores = jnp.einsum("bqhd,bkhd->bhqk", qkv[:, :, 0], qkv[:, :, 1]) / 6
        weights = jax.nn.softmax(jnp.where(jnp.tri(64, dtype=bool), scores, -jnp.inf))
        x = x + open_set.apply_mlp([p["out"]], jnp.einsum("bhqk,bkhd->bqhd", weights, qkv[:, :, 2]).reshape(x.shape))
        return x + open_set.apply_mlp(p["mlp"], open_set.layer_norm(x, p["g2"]), activation)

    if wrap := {"jitted": jax.jit, "checkpointed": jax.checkpoint}.get(spelling.split()[0]):
        layer = wrap(layer, static_argnums=2)

    def loss(blocks, x):
        for number, p in enumerate(blocks):
            x = layer(p, x, jax.nn.silu if edited and number == 11 else jax.nn.gelu)
        return (x**2).mean()

    arguments = open_set.gpt(rng, 24, 128, 1, 1)["blocks"], open_set.normal(rng, 4, 64, 128)
    return jax.grad(loss) if spelling.endswith("gradient") else loss, arguments


SPELLINGS = ("plain forward", "plain gradient", "jitted forward", "checkpointed gradient")
GROWING = {"layers": (layers, (12, 24, 48)), "operations": (operations, (5_000, 10_000, 20_000))}


def in_turn(jax, name, seconds):
    """A step's seconds at both sizes, and their ratio. The sizes take turns, so that a noisy machine slows both."""
    calls = []
    for step, args in map(getattr(importlib.import_module("second_set"), name), (1, 10)):
        calls.append(functools.partial(jax.jit(step), *args))
        calls[-1]()
    pairs, end = [], time.perf_counter() + seconds
    while len(pairs) < 3 or time.perf_counter() < end:
        pairs.append([measuring.median_seconds(call, 0.1) for call in calls])
    return *map(statistics.median, zip(*pairs)), statistics.median(ten / one for one, ten in pairs)


def measure(contender, name, size, seconds):
    """Seconds for the first call, and for a step if `seconds` are given to time it; then the MB that they took."""
    jax = measuring.import_jax(contender)
    import open_set

    if size == "both":
        return in_turn(jax, name, seconds)
    if size == "estimate":
        module = open_set if hasattr(open_set, name) else importlib.import_module("second_set")
        step, args = getattr(module, name)()
        with contextlib.redirect_stdout(io.StringIO()):
            gains = importlib.import_module("murni").explain(step, *args).speed_ups
        (call := functools.partial(jax.jit(step), *args))()
        return measuring.median_seconds(call, seconds), gains[16], gains[64]
    if name in SPELLINGS:
        step, args = transformer(jax, open_set, name, size)
    elif name in GROWING:
        step, args = GROWING[name][0](jax, open_set, size)
    else:
        step, args = getattr(importlib.import_module("second_set"), name)(size) if size else getattr(open_set, name)()
    compiled, args = jax.jit(step), jax.block_until_ready(args)

    def call():
        jax.block_until_ready(compiled(*args))

    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak that making the inputs reached.
    before = memory_mb("VmRSS")
    times = measuring.seconds_of(call), seconds and measuring.median_seconds(call, seconds)
    return *times, memory_mb("VmHWM") - before


def growth(ask, names):
    print("first call, s".ljust(20), "murni".rjust(8), "jax".rjust(8), " Murni's ms for each")
    for name, (_, sizes) in GROWING.items():
        for size in sizes:
            ours, theirs = (ask(c, name, size, MURNI_CACHE_DIR="")[0] for c in ("murni", "jax"))
            print(f"{f'{size} {name}':20} {ours:8.2f} {theirs:8.2f} {1e3 * ours / size:8.2f}", flush=True)


def edit(ask, names):
    print("first call, s".ljust(24), "cold".rjust(8), "edited".rjust(8))
    for name in SPELLINGS:
        with tempfile.TemporaryDirectory() as folder:
            cold, edited = (ask("murni", name, changed, MURNI_CACHE_DIR=folder)[0] for changed in (0, 1))
        print(f"{name:24} {cold:8.2f} {edited:8.2f} {edited / cold:8.0%}", flush=True)


def cores(ask, names):
    count = len(os.sched_getaffinity(0))
    titles = ("1 thread, ms", f"{count} threads, ms", "gain", "estimate, 16", "estimate, 64")
    print("a step".ljust(20), *(title.rjust(15) for title in titles))
    for name in names:
        alone = ask("murni", name, "estimate", seconds=0.2, MURNI_NUM_THREADS="1")[0]
        seconds, *estimates = ask("murni", name, "estimate", seconds=0.2)
        gains = (f"{gain:14.1f}x" for gain in (alone / seconds, *estimates))
        print(f"{name:20} {1e3 * alone:15.2f} {1e3 * seconds:15.2f}", *gains, flush=True)


def cache(ask, names):
    print("first call, s".ljust(20), *(title.rjust(8) for title in ("cold", "warm", "jax")), " warm, of JAX's")
    shares = []
    for name in names:
        cold, warm, theirs = (ask(c, name)[0] for c in ("murni", "murni", "jax"))
        shares.append(warm / theirs)
        print(f"{name:20} {cold:8.2f} {warm:8.2f} {theirs:8.2f} {shares[-1]:8.0%}", flush=True)
    if shares:
        print(f"geometric mean {statistics.geometric_mean(shares):.0%}, worst {max(shares):.0%}")


def crowding(ask, names):
    threads = 4 * len(os.sched_getaffinity(0))
    print("a step".ljust(20), "alone, ms".rjust(12), "busy process".rjust(14), f"{threads} threads".rjust(12))
    for name in names:
        alone, many = (ask("murni", name, seconds=1, **more)[1] for more in ({}, {"MURNI_NUM_THREADS": str(threads)}))
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                beside = ask("murni", name, seconds=1)[1]
            finally:
                busy.kill()
        print(f"{name:20} {1e3 * alone:12.3f} {beside / alone:13.2f}x {many / alone:11.2f}x", flush=True)


def tenfold(ask, names):
    print("10 times the work".ljust(20), *(t.rjust(8) for t in ("ms", "ms then", "time", "MB", "MB then", "memory")))
    for name in names:
        one, ten, ratio = ask("murni", name, "both", seconds=8)  # Also fills the cache: no compiler's memory counts.
        small, large = (ask("murni", name, scale, seconds=0.1)[2] for scale in (1, 10))
        rows = (1e3 * one, 1e3 * ten, ratio), (small, large, large / small)
        print(f"{name:20}", *("{:8.1f} {:8.1f} {:7.1f}x".format(*row) for row in rows), flush=True)


def main():
    parts = {part.__name__: part for part in (growth, edit, cores, cache, crowding, tenfold)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measuring.add_contenders(parser)
    parser.add_argument("--parts", default=",".join(parts), help="separated by commas")
    parser.add_argument("--only", help="workloads for cores, cache, crowding and tenfold, separated by commas")
    options = parser.parse_args()
    pythons, chosen = dict(options.contenders), options.parts.split(",")
    if set(pythons) != {"murni", "jax"} or not set(chosen) <= set(parts):
        parser.error(f"the contenders are murni and jax, and the parts are {', '.join(parts)}")
    first, second = workloads("open_set.py"), workloads("second_set.py")
    only = options.only.split(",") if options.only else first + second
    if unknown := set(only) - {*first, *second}:
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    with tempfile.TemporaryDirectory() as folder:

        def ask(contender, name, size=0, seconds=0, **environment):
            environment = {"MURNI_CACHE_DIR": folder} | environment
            return measuring.ask(pythons[contender], __file__, contender, name, size, seconds, **environment)

        for part in (part for part in parts if part in chosen):
            parts[part](ask, [name for name in only if name in {"tenfold": second, "cores": only}.get(part, first)])
            print()


if __name__ == "__main__":
    measuring.run(main, measure)
