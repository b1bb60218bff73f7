"""The cases of the table with one size made symbolic: by name, or as the length of a selection."""

import dataclasses
import functools
import itertools
import warnings

import jax
import numpy as np
from test_table import is_inexact, resolve

import murni
import murni.numpy as mnp
from murni.compiler.padding import capacity_of, padded, with_lengths
from murni.compiler.padding.programs import returned_lengths
from murni.core.array import as_array, scalar
from murni.core.sizes.arithmetic import of_atom
from murni.core.sizes.scopes import Scope
from murni.core.sizes.substitution import substituted
from murni.core.staging import graph_of
from murni.errors import InconclusiveDimensionOperation
from murni.transforms.lengths import replayed

REFUSED_BY_EAGER = (TypeError, ValueError, IndexError, RuntimeError, OverflowError, ZeroDivisionError)
# JAX cannot trace these without a size, so the table does not.
BOUNDED = {"numpy.unique", "numpy.intersect1d", "numpy.flatnonzero", "numpy.trim_zeros"}


def resized(x, axes, size):
    """`x` with its elements repeated along `axes`. Floats differ a little, and what is sorted or regular stays so."""
    if not axes:
        return x
    count, given = x.shape[axes[0]], x
    for axis in axes:
        x = np.take(x, np.arange(size) % count, axis)
    turns = [np.expand_dims(np.arange(size) // count, [a for a in range(x.ndim) if a != axis]) for axis in axes]
    if is_inexact(x) and len(axes) > 1:
        x = (x * (turns[0] == turns[1]) * 0.93 ** turns[0]).astype(x.dtype)
    elif is_inexact(x):
        x = (x * np.random.default_rng(0).uniform(0.6, 1, x.shape) ** np.minimum(turns[0], 1)).astype(x.dtype)
    for step in (1, -1) if x.ndim == 1 and count > 3 else ():
        if np.array_equal(np.sort(given)[::step], given, equal_nan=is_inexact(x)):
            return np.sort(x)[::step].copy()
    return x


def weights(y):
    counts = [mnp.arange(size).reshape(size, *[1] * axis) * (axis + 1.3) for axis, size in enumerate(y.shape[::-1])]
    return (1.25 + 0.75 * mnp.sin(mnp.asarray(sum(counts, 1.0)))).astype(y.dtype)


class Sized:
    """A case in which some `sites` take one size. Each is the number of a leaf and its axis, or None for an integer."""

    def __init__(self, case, sites):
        self.case, self.sites = case, sites
        self.leaves, self.structure = jax.tree.flatten((case.args, case.kwargs))
        self.places = [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, np.ndarray)]
        self.axes = [[axis for leaf, axis in sites if leaf == n] for n in self.places]
        self.size = size_at(self.leaves, sites[0])
        self.larger = max(capacity_of(self.size), 4) + 1
        self.is_size = sites[0][1] is not None or not self.places or case.name.startswith("random.")
        self.has_gradients = "grad" not in case.skip and any(is_inexact(self.leaves[n]) for n in self.places)

    def __str__(self):
        return f"{self.case.name} with a size at {self.sites}"

    def data(self, size):
        return [resized(self.leaves[n], axes, size) for n, axes in zip(self.places, self.axes)]

    def values(self, size, *arrays):
        given = {leaf: size for leaf, axis in self.sites if axis is None} | dict(zip(self.places, arrays))
        args, kwargs = self.structure.unflatten([given.get(n, leaf) for n, leaf in enumerate(self.leaves)])
        function, via = resolve(murni, self.case.name), self.case.via
        results = via(function, murni, *args, **kwargs) if via else function(*args, **kwargs)
        return [mnp.asarray(result) for result in murni.tree.leaves(results)]

    def __call__(self, size, *arrays):
        """The results, then the gradient of a weighting of them by each floating argument."""
        if not self.has_gradients:
            return self.values(size, *arrays)

        def floating(*arrays):
            results = self.values(size, *arrays)
            return [result for result in results if is_inexact(result)], results

        outputs, pull, results = murni.vjp(floating, *arrays, has_aux=True)
        gradients = pull([weights(y) for y in outputs])
        return [*results, *(gradient for gradient, x in zip(gradients, arrays) if is_inexact(x))]

    def specs(self):
        shapes = [self.leaves[n].shape for n in self.places]
        return "n", *(", ".join("n" if a in own else "_" for a in range(len(s))) for s, own in zip(shapes, self.axes))

    def selected(self, mask, *arrays):
        def chosen(x, axes):
            return functools.reduce(lambda x, axis: x[*[slice(None)] * axis, mask], axes, x)

        return self(mask[mask].shape[0], *map(chosen, arrays, self.axes))

    def scattered(self, size, room):
        """A mask of `room` elements, and arrays from which it selects `data(size)`. The rest is NaN if it can be."""
        rows = np.sort(np.random.default_rng(size).permutation(room)[:size])
        arrays = []
        for x, axes in zip(self.data(size), self.axes):
            arrays.append(poisoned([room if a in axes else n for a, n in enumerate(x.shape)], x.dtype))
            arrays[-1][np.ix_(*(rows if a in axes else range(n) for a, n in enumerate(x.shape)))] = x
        return np.isin(np.arange(room), rows), *arrays

    @functools.cache  # noqa: B019
    def expected(self, size):
        """What eager mode gives, or None if it refuses."""
        return outcome(lambda: self(size, *map(as_array, self.data(size))))

    def can_vary(self):
        """Whether the other arguments leave the size free."""
        for size in (self.larger, 2 * self.size):
            try:
                with warnings.catch_warnings(action="ignore"):
                    murni.eval_shape(functools.partial(self.values, size), *self.data(size))
                return True
            except REFUSED_BY_EAGER:
                pass
        return False


def poisoned(shape, dtype):
    return np.full(shape, np.nan if dtype.kind in "fc" else 77, dtype)


def outcome(function):
    try:
        with murni.disable_jit():
            return [np.asarray(x) for x in function()]
    except InconclusiveDimensionOperation:
        raise
    except REFUSED_BY_EAGER:
        return None


def size_at(leaves, site):
    return leaves[site[0]] if site[1] is None else leaves[site[0]].shape[site[1]]


def sites_of(case):
    """The axes of its arrays but for keys, and its integers. A sampler's or a constructor's integers come first."""
    leaves = jax.tree.leaves((case.args, case.kwargs))
    arrays = [(n, x) for n, x in enumerate(leaves) if isinstance(x, np.ndarray)]
    axes = [(n, axis) for n, x in arrays if (n, x.dtype, x.ndim) != (0, np.uint32, 1) for axis in range(x.ndim)]
    integers = [(n, None) for n, leaf in enumerate(leaves) if type(leaf) is int and 1 < leaf < 100]
    sites = integers + axes if case.name.startswith("random.") else axes + integers * (not case.via)
    return [(site, size_at(leaves, site)) for site in sites if size_at(leaves, site) > 1]


def variants(case):
    """For each site in turn, the smallest group of sites with it whose size can vary."""
    if case.name.startswith("scipy.stats.") and isinstance(case.args[0], float):  # The table has these at one point.
        case = dataclasses.replace(case, args=(np.full(3, case.args[0], np.float32), *case.args[1:]))
    sites, done = sites_of(case) if "jit" not in case.skip or case.name in BOUNDED else [], set()
    for site, size in sites:
        others = [other for other, own in sites if own == size and other != site and other not in done]
        groups = (group for count in range(len(others) + 1) for group in itertools.combinations(others, count))
        for group in () if site in done else itertools.islice(groups, 130):
            if (sized := Sized(case, (site, *group))).can_vary():
                done.update(sized.sites)
                yield sized
                break


class Symbolic:
    """Traces as `jit` does, and runs the graphs in NumPy, which is much quicker than compiling them."""

    def __init__(self, sized, pads):
        self.sized, self.pads, self.traces = sized, pads, []

    def trace(self, size, arrays):
        for graph, scope in self.traces:
            if scope.admits({"n": size}):
                return graph, scope.bindings({"n": size})
        scope = Scope({"n": size})
        n, types = of_atom(scope.symbol("n")), [as_array(x).type for x in arrays]
        named = [[n if a in own else old for a, old in enumerate(x.shape)] for x, own in zip(types, self.sized.axes)]
        graph = graph_of(functools.partial(self.sized, n), [x.with_shape(s) for x, s in zip(types, named)])
        scope.is_sealed = True
        self.traces.append((graph, scope))
        return graph, scope.bindings({"n": size})

    def named(self, size):
        graph, values = self.trace(size, arrays := self.sized.data(size))
        if not self.pads:
            with murni.disable_jit():
                return replayed(graph, values, [*map(as_array, arrays)])
        program = padded(with_lengths(graph), {n: capacity_of(size) for n in values}, [False] * len(arrays))
        rooms = [poisoned(own.shape, x.dtype) for x, own in zip(arrays, program.input_types)]
        for room, x in zip(rooms, arrays):
            room[*map(slice, x.shape), ...] = x
        return real_parts(graph, program, values, [*rooms, scalar(size, np.dtype(np.int32))])

    def selected(self, size, room):
        arrays = self.sized.scattered(size, room)
        if not self.traces:
            self.traces.append(graph_of(self.sized.selected, [as_array(x).type for x in arrays]))
        return real_parts(self.traces[0], with_lengths(self.traces[0]), {}, arrays)


def real_parts(graph, program, values, arrays):
    with murni.disable_jit():
        results = program(*map(as_array, arrays))
    values = values | dict(zip(returned_lengths(graph), map(int, results[len(graph.outputs) :])))
    shapes = [substituted(own.shape, values) for own in graph.output_types]
    return [np.asarray(x)[*map(slice, shape), ...] for x, shape in zip(results, shapes)]


class Compiled:
    def __init__(self, sized):
        self.sized, self.traces = sized, (traces := set())

        def counted(ruler, *arrays):
            results = sized(ruler.shape[0], *arrays)
            traces.add(ruler.shape[0])
            return results

        self.by_name, self.by_mask = murni.jit(counted, shapes=sized.specs()), murni.jit(sized.selected)

    def named(self, size):
        return self.by_name(np.zeros(size, bool), *self.sized.data(size))

    def selected(self, size, room):
        return self.by_mask(*self.sized.scattered(size, room))
