"""Hunt for cliffs: time every function of the tests' table, and its gradient, beside its fastest peer.

    PYTHONPATH=tests python benchmarks/hunt.py [FAMILY or FUNCTION ...] [--sizes large,batched]

`small` is the table's first case of a function, and `batched` is a `vmap` of that. `large` stretches its longest axis,
or repeats a square matrix along a diagonal. JAX always races. NumPy, SciPy and PyTorch race for values where they have a
function of the same name that gives the same result, except that samplers race JAX alone. A large case also runs at an
eighth of its size, to show how its time grows. All run on one core and are timed by the CPU time that they use, so
a busy machine matters little. It prints what is below --below, or grows more than twice as fast as its data.
"""

import argparse
import contextlib
import dataclasses
import importlib
import math
import os
import signal
import statistics
import time
import warnings

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Before any library starts its threads.

import jax
import numpy as np
import torch
from table import families
from test_table import flat_function, is_inexact

import murni
import murni.numpy

ELEMENTS, SIDE, BATCH = 1 << 18, 256, 2048
MOST_FLOPS = 4e9  # A case whose work grows faster than its data is not stretched beyond this.
PATIENCE = 15  # Seconds for JAX, which unrolls some functions over their whole length.
PEERS = {
    "numpy": lambda name: name if name.startswith("numpy.") else None,
    "scipy": lambda name: name if name.startswith("scipy.") else None,
    "torch": lambda name: name.replace("numpy.", "torch.").replace("scipy.", "torch."),
}


def is_array(x):
    return isinstance(x, np.ndarray)


def stretched(case, share=1):
    """The case with about `ELEMENTS * share` elements in its largest array, or None if it has no array to stretch."""
    leaves, structure = jax.tree.flatten((case.args, case.kwargs))
    if case.name.startswith("random."):  # Its size is a shape among its arguments.
        shapes = [n for n, x in enumerate(case.args) if isinstance(x, tuple) and x]
        if not shapes:
            return None
        shape = (int(ELEMENTS * share) // math.prod(case.args[shapes[0]][1:]), *case.args[shapes[0]][1:])
        return dataclasses.replace(case, args=(*case.args[: shapes[0]], shape, *case.args[shapes[0] + 1 :]))
    largest = max(filter(is_array, leaves), key=np.size, default=np.zeros(()))
    if largest.size < 2:
        return None
    length = max(largest.shape)
    rank = largest.shape.count(length)
    times = (ELEMENTS * share / largest.size) ** (1 / rank) if rank == 1 else SIDE * share ** (1 / 2) / length
    times, rng = max(2, int(times if rank < 3 else times ** (2 / rank))), np.random.default_rng(0)

    def stretch(x):
        if x.shape[-2:] == (length, length):
            return np.kron(np.eye(times, dtype=x.dtype), x)
        is_sorted = x.shape == (length,) and x.dtype.kind in "iuf" and (np.diff(x.astype(float)) > 0).all()
        for axis in (axis for axis, size in enumerate(x.shape) if size == length):
            x = np.take(x, rng.integers(0, length, length * times), axis)
        if x.dtype.kind == "f" and x.size > largest.size:
            x = x * rng.uniform(0.98, 1, x.shape).astype(x.dtype)
        return np.linspace(x.min(), x.max(), x.size).astype(x.dtype) if is_sorted else x

    args, kwargs = structure.unflatten([stretch(x) if is_array(x) else x for x in leaves])
    return dataclasses.replace(case, args=args, kwargs=kwargs)


def seconds(call):
    """The least CPU time of a call, from a few rounds."""
    call()
    start = time.process_time()
    call()
    best = time.process_time() - start
    count = min(int(0.002 / max(best, 1e-6)) + 1, 200)
    for _ in range(3 if best < 0.05 else 0):
        start = time.process_time()
        for _ in range(count):
            call()
        best = min(best, (time.process_time() - start) / count)
    return best


def compiled(library, case, is_batched, is_gradient):
    # The function must not hold the large arrays, or every call would look whether they have changed.
    args, kwargs = jax.tree.map(lambda x: np.zeros(()) if is_array(x) else x, (case.args, case.kwargs))
    function = flat_function(library, dataclasses.replace(case, args=args, kwargs=kwargs))[0]
    data = flat_function(library, case)[1]
    if is_gradient:
        value = function

        def function(*arrays):
            results, pull = library.vjp(lambda *xs: [y for y in value(*xs) if is_inexact(y)], *arrays)
            assert results
            return [g for g, x in zip(pull(results), arrays) if is_inexact(x)]

    if is_batched:
        function, data = library.vmap(function), [np.stack([x] * BATCH) for x in data]
    arrays = [*map(library.numpy.asarray, data)]
    function = library.jit(function)
    assert library is murni or (function.lower(*arrays).cost_analysis() or {}).get("flops", 0) < MOST_FLOPS
    return lambda: library.block_until_ready(function(*arrays))


def eager_peers(case, expected):
    for peer, spell in PEERS.items():
        with contextlib.suppress(Exception):
            module, _, name = spell(case.name).rpartition(".")
            try:
                function = getattr(importlib.import_module(module), name)
            except ModuleNotFoundError:
                module, _, family = module.rpartition(".")
                function = getattr(getattr(importlib.import_module(module), family), name)
            wrap = torch.tensor if peer == "torch" else np.asarray
            args, kwargs = jax.tree.map(lambda x: wrap(x) if is_array(x) else x, (case.args, case.kwargs))  # noqa: B023
            found = function(*args, **kwargs)
            found = [np.asarray(x) for x in (found if isinstance(found, tuple | list) else [found])]
            is_view = any(np.may_share_memory(x, np.asarray(y)) for x in found for y in jax.tree.leaves(args))
            if not is_view and np.allclose(abs(found[0]), abs(np.asarray(expected[0])), 1e-2, 1e-2, equal_nan=True):
                yield peer, seconds(lambda: function(*args, **kwargs))  # noqa: B023


def race(case, size, is_gradient):
    """Murni's time, its fastest peer, that peer's time, and for a large case how much faster than its data it grows."""
    own = stretched(case) if size == "large" else case
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, PATIENCE)
        theirs = compiled(jax, own, size == "batched", is_gradient)
        times = {"jax": seconds(theirs)}
    except Exception:  # The case has no form of this size, or no gradient.
        return None
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    if size != "batched" and not is_gradient and not case.via and not case.name.startswith("random."):
        times |= eager_peers(own, theirs())
    ours, growth = seconds(compiled(murni, own, size == "batched", is_gradient)), 1
    if size == "large" and ours > 0.01:
        with contextlib.suppress(Exception):
            growth = ours / seconds(compiled(murni, stretched(case, 1 / 8), False, is_gradient)) / 8
    return ours, *min(times.items(), key=lambda item: item[1]), growth


def give_up(*_):
    raise TimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="families of the table, or functions such as numpy.sort")
    parser.add_argument("--sizes", default="small,large,batched", type=lambda text: text.split(","))
    parser.add_argument("--below", type=float, default=0.8)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGVTALRM, give_up)
    ratios = {size: [] for size in options.sizes}
    for family, cases in families().items():
        for case in {case.name: case for case in reversed(cases) if "jit" not in case.skip}.values():
            if options.only and not {family, case.name} & {*options.only}:
                continue
            data = flat_function(jax, case)[1]
            for size in (size for size in options.sizes if data and not (size == "batched" and "vmap" in case.skip)):
                for is_gradient in [False, True][: 1 + ("grad" not in case.skip and any(map(is_inexact, data)))]:
                    label = f"{case.name}{' gradient' * is_gradient}, {size}"
                    try:
                        found = race(case, size, is_gradient)
                    except Exception as error:
                        print(f"{label:60} {type(error).__name__}: {str(error)[:100]!r}", flush=True)
                        continue
                    if found:
                        ours, peer, theirs, growth = found
                        ratios[size].append(theirs / ours)
                        if theirs / ours < options.below or growth > 2:
                            grows = f", grows {growth:.1f} times as fast" * (growth > 2)
                            print(f"{label:60}{1e3 * ours:9.3f} ms {theirs / ours:6.2f}x {peer}{grows}", flush=True)
            jax.clear_caches()
    for size, found in ratios.items():
        slow = sum(ratio < options.below for ratio in found)
        print(
            f"{size}: {len(found)} timed, geometric mean {statistics.geometric_mean(found or [1]):.2f}x, {slow} below"
        )


if __name__ == "__main__":
    main()
