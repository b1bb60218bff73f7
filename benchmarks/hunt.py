"""Hunt for cliffs: time every function of the tests' table, and its gradient, beside its fastest peer.

    PYTHONPATH=tests python benchmarks/hunt.py [FAMILY or FUNCTION ...] [--sizes large,batched]

`small` is the table's first case of a function, and `batched` is a `vmap` of that. `large` stretches its longest axis,
repeats a square matrix along a diagonal, or raises the integer that gives its size. JAX races unless Murni's call is
over sooner than JAX's call of a function that does nothing. NumPy, SciPy and PyTorch race for values where they have a
function of the same name that gives the same result, except that samplers race JAX alone. A slow large case also runs
at an eighth of its size, to show how its time grows. All run in turns on one core and are timed by the CPU time that
they use, so a busy machine matters little. It prints what is below --below, or grows more than twice as fast as its
data and results, with its speed against JAX and against the fastest peer.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import importlib
import math
import os
import re
import signal
import statistics
import time
import warnings

os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])  # Before any library starts its threads.

import jax
import numpy as np
import torch
from table import families
from test_table import flat_function, is_inexact, resolve

import murni
import murni.numpy

ELEMENTS, SIDE, BATCH = 1 << 18, 256, 2048
MOST_FLOPS, MOST_RESULTS, MOST_HELD = 2e9, 1 << 22, 1 << 25  # A case that grows faster than its data is stretched less.
PATIENCE = 10  # Seconds for JAX, which unrolls some functions over their whole length.
PEERS = {
    "numpy": lambda name: name if name.startswith("numpy.") else None,
    "scipy": lambda name: name if name.startswith("scipy.") else None,
    "torch": lambda name: name.replace("numpy.", "torch.").replace("scipy.", "torch."),
}


def is_array(x):
    return isinstance(x, np.ndarray)


def with_points(case):
    """The table calls some distributions at one fixed point, which would leave nothing to time."""
    if case.name.startswith("scipy.stats.") and not any(map(is_array, jax.tree.leaves(case.args))):
        return dataclasses.replace(case, args=(np.array([case.args[0]] * 6, np.float32), *case.args[1:]))
    return case


def resized(case, share):
    """The case with a larger shape or integer among its arguments, or None if it has neither."""
    results = jax.eval_shape(flat_function(jax, case)[0], *flat_function(jax, case)[1])
    for kind in (tuple, int):
        for place, x in [*enumerate(case.args), *case.kwargs.items()]:
            if type(x) is kind and x:
                side = ELEMENTS * share if results[0].ndim < 2 else 2 * SIDE * share ** (1 / 2)
                x = int(side) if kind is int else (int(ELEMENTS * share) // math.prod(x[1:]), *x[1:])
                if isinstance(place, str):
                    return dataclasses.replace(case, kwargs=case.kwargs | {place: x})
                return dataclasses.replace(case, args=(*case.args[:place], x, *case.args[place + 1 :]))
    return None


def stretched(case, share=1):
    """The case with about `ELEMENTS * share` elements in its largest array, or None if nothing gives it a size."""
    leaves, structure = jax.tree.flatten((case.args, case.kwargs))
    is_sampler = case.name.startswith("random.")
    arrays = [x for x in leaves[is_sampler:] if is_array(x)]  # A sampler's key stays as it is.
    largest = max(arrays, key=np.size, default=np.zeros(()))
    if largest.size < 2 or (is_sampler and any(type(x) is tuple for x in (*case.args, *case.kwargs.values()))):
        return resized(case, share) if is_sampler or not arrays else None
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

    args, kwargs = structure.unflatten([stretch(x) if any(x is y for y in arrays) else x for x in leaves])
    return dataclasses.replace(case, args=args, kwargs=kwargs)


def seconds(call):
    """The least CPU time of a call, from about 3 ms of them. Only a very long call is made just once."""
    best, spent, count, rounds = math.inf, 0.0, 1, 0
    while spent < 0.003 or (rounds < 2 and spent < 0.3):
        start = time.process_time()
        for _ in range(count):
            call()
        taken = time.process_time() - start
        best, spent = min(best, taken / count), spent + taken
        count, rounds = int(0.0005 / best) + 1, rounds + 1
    return best


def in_turns(calls):
    """Each contender's best time. Only those that are near Murni or ahead of it run again."""
    times = {name: seconds(call) for name, call in calls.items()}
    for margin in (3, 1.2, 1.2):
        if rivals := [name for name in calls if name != "murni" and times[name] < margin * times["murni"] < 0.2]:
            times |= {name: min(times[name], seconds(calls[name])) for name in ("murni", *rivals)}
    return times


@functools.cache
def empty_call():
    function, x = jax.jit(lambda x: [x + 1]), jax.numpy.zeros(())
    return min(seconds(lambda: jax.block_until_ready(function(x))) for _ in range(10))


def jitted(library, case, is_batched, is_gradient):
    # The function must not hold the large arrays, or every call would look whether they have changed.
    args, kwargs = jax.tree.map(lambda x: np.zeros(()) if is_array(x) else x, (case.args, case.kwargs))
    function = flat_function(library, dataclasses.replace(case, args=args, kwargs=kwargs))[0]
    data = flat_function(library, case)[1]
    if is_gradient:
        value = function

        def function(*arrays):
            results, pull = library.vjp(lambda *xs: [y for y in value(*xs) if is_inexact(y)], *arrays)
            return [g for g, x in zip(pull(results), arrays) if is_inexact(x)]

    if is_batched:
        function, data = library.vmap(function), [np.stack([x] * BATCH) for x in data]
    return library.jit(function), [*map(library.numpy.asarray, data)]


def warmed(library, function, arrays):
    library.block_until_ready(function(*arrays))
    return lambda: library.block_until_ready(function(*arrays))


def result_size(case):
    function, data = flat_function(murni, case)
    return sum(math.prod(y.shape) for y in murni.eval_shape(function, *data))


def fitted(case, size, is_gradient):
    """The case at this size, the share of the full size that it has, and JAX's function for it."""
    for share in (1, 1 / 16, 1 / 256):
        own = stretched(case, share) if size == "large" else case
        function, arrays = jitted(jax, own, size == "batched", is_gradient)
        if size == "small":
            return own, share, function, arrays
        lowered = function.lower(*arrays)
        results = sum(math.prod(y.shape) for y in jax.tree.leaves(lowered.out_info))
        shapes = {*re.findall(r"tensor<([\dx]+)x", lowered.as_text())}  # LAPACK's work is not among the flops.
        held = max((math.prod(map(int, shape.split("x"))) for shape in shapes), default=0)
        flops = (lowered.cost_analysis() or {}).get("flops", 0)
        if results <= MOST_RESULTS and held <= MOST_HELD and flops < MOST_FLOPS:
            return own, share, function, arrays
    raise OverflowError


@contextlib.contextmanager
def patiently():
    """By the wall clock, since a timer of CPU time would make `process_time` coarse."""
    signal.setitimer(signal.ITIMER_REAL, PATIENCE)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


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
                yield peer, functools.partial(function, *args, **kwargs)


def race(case, size, is_gradient):
    """Each contender's time, and how much faster than its data Murni's grows; or None if there is no such race."""
    try:
        with patiently():
            own, share, *theirs = fitted(case, size, is_gradient)
    except Exception:
        return None
    ours = warmed(murni, *jitted(murni, own, size == "batched", is_gradient))
    calls, first = {"murni": ours}, seconds(ours)
    if first > empty_call():
        with contextlib.suppress(Exception), patiently():
            calls["jax"] = warmed(jax, *theirs)
    if size != "batched" and not is_gradient and not case.via and not case.name.startswith("random."):
        calls |= eager_peers(own, ours())
    times, growth = {"jax": empty_call() if first <= empty_call() else math.inf} | in_turns(calls), 1
    if size == "large" and times["murni"] > 0.01:
        with contextlib.suppress(Exception):
            smaller = stretched(case, share / 8)
            work = max(8, result_size(own) / result_size(smaller))
            growth = times["murni"] / seconds(warmed(murni, *jitted(murni, smaller, False, is_gradient))) / work
    return times, growth


def chosen(only):
    """The first case of each function, under the first of its names."""
    firsts = {}
    for family, cases in families().items():
        for case in cases:
            if "jit" not in case.skip and (not only or {family, case.name} & {*only}):
                function = resolve(murni, case.name)
                firsts.setdefault(id(function), (function, with_points(case)))
    return [case for _, case in firsts.values()]


def give_up(*_):
    raise TimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("only", nargs="*", help="families of the table, or functions such as numpy.sort")
    parser.add_argument("--sizes", default="small,large,batched", type=lambda text: text.split(","))
    parser.add_argument("--below", type=float, default=0.8)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, give_up)
    ratios = {size: [] for size in options.sizes}
    cases, unraced = chosen(options.only), dict.fromkeys(options.sizes, 0)
    gc.freeze()  # The collector would walk JAX and PyTorch again and again.
    for number, case in enumerate(cases):
        function, data = flat_function(murni, case)
        has_gradient = "grad" not in case.skip and any(map(is_inexact, data))
        has_gradient = has_gradient and any(map(is_inexact, murni.eval_shape(function, *data)))
        for size in (size for size in options.sizes if size != "batched" or (data and "vmap" not in case.skip)):
            for is_gradient in [False, True][: 1 + has_gradient]:
                label = f"{case.name}{' gradient' * is_gradient}, {size}"
                try:
                    found = race(case, size, is_gradient)
                except Exception as error:
                    print(f"{label:56} {type(error).__name__}: {str(error)[:100]!r}", flush=True)
                    continue
                if not found:
                    unraced[size] += 1
                    break
                times, growth = found
                ours, peer = times.pop("murni"), min(times, key=times.get)
                ratios[size] += [times[peer] / ours] if times[peer] < math.inf else []
                if times[peer] / ours < options.below or growth > 2:
                    against = f"{times['jax'] / ours:7.2f}x jax {times[peer] / ours:7.2f}x {peer}"
                    grows = f", grows {growth:.1f} times as fast" * (growth > 2)
                    print(f"{label:56}{1e3 * ours:9.3f} ms {against}{grows}", flush=True)
        if number % 20 == 19:
            jax.clear_caches()
    for size, found in ratios.items():
        slow, mean = sum(ratio < options.below for ratio in found), statistics.geometric_mean(found or [1])
        print(
            f"{size}: {len(found)} timed, geometric mean {mean:.2f}x, {slow} below; {unraced[size]} have no such form"
        )


if __name__ == "__main__":
    main()
