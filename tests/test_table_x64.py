"""The table under `jit` with 64 bits on, and functions at sizes on both sides of each change of method, against JAX.

This runs a sample. `make test-x64` runs every case.
"""

import dataclasses
import os
import zlib

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special
import scipy.stats
from table import bools, case, complexes, families, floats, ints
from table.linalg import dominant, factored, heavy, in_a_loop, phase_free, positive, reflected
from test_table import assert_same, flat_function, is_inexact, resolve, with_gradients

import murni
from murni.core.array import as_array

WIDER = {np.dtype("f4"): "f8", np.dtype("c8"): "c16", np.dtype("i4"): "i8"}
ONE_IN = 1 if os.environ.get("MURNI_WHOLE_TABLE") else 48
# These stop at a tolerance of their own.
ITERATIVE = {"scipy.sparse.linalg.gmres", "scipy.optimize.minimize"}
# JAX computes these partly in 32 bits, or to no more digits. The last test has other oracles for them.
COARSE_IN_JAX = {
    "lax.shape_as_value": lambda shape: np.array(shape),
    "numpy.tri": np.tri,
    "scipy.linalg.pascal": lambda n: scipy.linalg.pascal(n).astype(float),
    "scipy.special.beta": scipy.special.beta,
    "scipy.special.betaln": scipy.special.betaln,
    "scipy.special.bernoulli": scipy.special.bernoulli,
    "scipy.stats.betabinom.logpmf": scipy.stats.betabinom.logpmf,
    "scipy.stats.poisson.entropy": scipy.stats.poisson.entropy,
    "nn.dot_product_attention": None,
    "nn.scaled_matmul": None,
}


def factorisations(n):
    """Unrolled up to 4, then loops: up to 12 for spectra, 128 for QR and 256 for the rest. Tiles or LAPACK beyond."""
    square = dominant(n, n) + np.roll(n**0.5 * np.eye(n, dtype="f4"), 1, 0)
    triangle, tall = heavy(n, n) + n**0.5 * np.eye(n, dtype="f4"), floats(n, max(n - 2, 1))
    return [
        case("numpy.linalg.solve", square, floats(n)),
        case("numpy.linalg.solve", square.astype("c8") + complexes(n, n) / n, complexes(2, n, 2)),
        case("numpy.linalg.inv", square),
        case("numpy.linalg.det", square / 4),
        case("numpy.linalg.slogdet", square),
        case("numpy.linalg.slogdet", square, method="qr", skip="grad"),
        case("numpy.linalg.cholesky", positive(2, n, n)),
        case("numpy.linalg.qr", tall),
        case("numpy.linalg.qr", complexes(n, n + 1), "complete", skip="grad"),
        case("numpy.linalg.lstsq", floats(n + 2, n), floats(n + 2)),
        case("numpy.linalg.eigvalsh", floats(n, n)),
        case("numpy.linalg.svdvals", tall),
        case("numpy.linalg.eigh", floats(n, n), via=phase_free),
        case("lax.linalg.eigh", floats(2, n, n), via=in_a_loop),
        case("lax.linalg.svd", floats(2, n, n), via=in_a_loop),
        case("lax.linalg.lu", tall),
        case("lax.linalg.householder_product", tall, via=reflected, skip="grad"),
        case("lax.linalg.ormqr", tall, floats(n, 2), transpose=True, via=reflected, skip="grad"),
        case("lax.linalg.cholesky_update", np.triu(triangle), floats(n), skip="grad"),
        case("lax.linalg.tridiagonal_solve", floats(n), floats(n, low=5, high=6), floats(n, seed=1), floats(n, 2)),
        case("scipy.linalg.solve_triangular", triangle, floats(n, 2)),
        case("scipy.linalg.cho_solve", positive(n, n), floats(n), via=factored("cho_factor")),
        case("scipy.linalg.lu_solve", square, floats(n), trans=1, via=factored("lu_factor")),
        case("scipy.linalg.expm", floats(n, n) / n**0.5),
        case("scipy.linalg.hessenberg", floats(n, n), calc_q=True, skip="grad"),
    ]


def at_thresholds():
    yield from (each for n in (1, 3, 4, 5, 12, 13, 33, 65) for each in factorisations(n))
    for n, sides in ((8, 256), (8, 257), (256, 4), (257, 3), (257, 4)):
        yield case("scipy.linalg.solve_triangular", heavy(n, n) + n**0.5 * np.eye(n, dtype="f4"), floats(n, sides))
    for n in (512, 513):
        yield case("lax.linalg.lu_pivots_to_permutation", ints(n, high=n), n)
    for n in (33, 14563, 14564, 21846):
        yield case("numpy.linalg.qr", floats(n, 3))
        yield case("lax.linalg.ormqr", floats(n, 3), floats(2, n), left=False, via=reflected, skip="grad")
    for n in (16, 17):
        yield case("numpy.searchsorted", np.sort(floats(n)), floats(5))
        yield case("numpy.interp", floats(5), np.sort(floats(n)), floats(n, seed=1))
    for n in (16, 17, 61, 67, 255, 256, 2048, 4096):
        yield case("numpy.fft.fft", complexes(n))
        yield case("numpy.fft.rfft", floats(2, n))
    for n in (8, 9):
        yield case("numpy.convolve", floats(40), floats(n))
    for n in (2, 33, 4097, 2**17 + 1):
        yield case("numpy.sort", np.random.default_rng(n).permutation(n).astype("f4"))
        yield case("numpy.argsort", ints(n, high=1000))
        yield case("lax.top_k", np.random.default_rng(n).permutation(n).astype("f4"), 2)
        yield case("numpy.cumsum", floats(n))
        yield case("numpy.cumsum", bools(n))
        yield case("numpy.argmax", floats(n))
        yield case("numpy.bincount", ints(n), floats(n), length=10)
        yield case("numpy.nonzero", bools(n), size=5)
        yield case("ops.segment_sum", floats(n, 2), ints(n), 10)
    yield case("numpy.sort", ints(2**20 + 1, high=1000))


def shapes(case):
    return "-".join("x".join(map(str, x.shape)) for x in jax.tree.leaves(case.args) if isinstance(x, np.ndarray))


def widened(case):
    def wide(x):
        return x.astype(WIDER.get(x.dtype, x.dtype)) if isinstance(x, np.ndarray) else x

    args, kwargs = jax.tree.map(wide, (case.args, case.kwargs))
    return dataclasses.replace(case, args=args, kwargs=kwargs)


def sample():
    for family, cases in (families() | {"thresholds": list(at_thresholds())}).items():
        for number, each in enumerate(cases):
            name = f"{family}-{each.name}-{shapes(each)}-{number}"
            if "jit" not in each.skip and zlib.crc32(name.encode()) % ONE_IN == 0:
                yield pytest.param(each, id=name)


def both_functions(case):
    (ours, data), (theirs, _) = flat_function(murni, case), flat_function(jax, case)
    if "grad" not in case.skip and any(map(is_inexact, data)):
        ours, theirs = with_gradients(murni, ours), with_gradients(jax, theirs)
    return ours, theirs, data


@pytest.mark.parametrize("case", list(sample()))
def test_matches_jax_with_64_bits(case):
    with jax.enable_x64(), murni.config.enable_x64():
        try:
            ours, theirs, data = both_functions(widened(case))
            expected, found = jax.jit(theirs)(*data), murni.jit(ours)(*map(as_array, data))
        except (TypeError, ValueError):
            if not names_a_32_bit_type(case):
                raise
            ours, theirs, data = both_functions(case)
            expected, found = jax.jit(theirs)(*data), murni.jit(ours)(*map(as_array, data))
    if case.name in COARSE_IN_JAX:
        expected = [np.asarray(x, y.dtype) for x, y in zip(expected, found, strict=True)]
    is_exact = case.name not in {*ITERATIVE, *COARSE_IN_JAX}
    is_wide = all(x.real.dtype == np.float64 for x in [*data, *expected] if is_inexact(x))
    # 1e-9 is too tight for a result that has passed through float32.
    assert_same(found, expected, 1e-9 if is_exact and is_wide else case.tolerance, "jit")


def names_a_32_bit_type(case):
    """Whether the call holds a 32-bit value or type besides its arrays, so that JAX too refuses wider ones."""
    _, theirs, data = both_functions(widened(case))
    try:
        jax.eval_shape(theirs, *data)
    except (TypeError, ValueError):
        return True
    return case.name == "lax.reduce"  # JAX promotes its initial value.


def test_what_jax_computes_coarsely_has_all_its_digits():
    for each in map(widened, (each for cases in families().values() for each in cases)):
        if COARSE_IN_JAX.get(each.name):
            with murni.config.enable_x64():
                found = resolve(murni, each.name)(*each.args, **each.kwargs)
            assert_same([found], [COARSE_IN_JAX[each.name](*each.args, **each.kwargs)], 1e-11, each.name)
