#!/usr/bin/env python3
"""How compile time, step time and memory grow, what the disk cache saves, and what a crowded machine costs.

    scaling.py murni=.venv/bin/python jax=.venv/bin/python [--parts growth,cache,crowding,tenfold] [--only hmc,heat]

growth: the first call of ever longer programs, with an empty cache.
cache: the first call of the open set's workloads in a later process, against JAX's first call.
crowding: Murni's step beside a busy process, and with more threads than cores.
tenfold: Murni's step and peak memory on the second set, with the work multiplied by ten.
"""

import argparse
import functools
import importlib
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
    if name in GROWING:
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
    parts = {part.__name__: part for part in (growth, cache, crowding, tenfold)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    measuring.add_contenders(parser)
    parser.add_argument("--parts", default=",".join(parts), help="separated by commas")
    parser.add_argument("--only", help="workloads for cache, crowding and tenfold, separated by commas")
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
            parts[part](ask, [name for name in only if name in (second if part == "tenfold" else first)])
            print()


if __name__ == "__main__":
    measuring.run(main, measure)
