"""QR and products with its reflections, at a cost that follows the size of the operands."""

import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.linalg
from compiler.harness import traced

import murni
import murni.numpy as mnp
from murni import lax
from murni.core.graph import all_ops
from murni.scipy import linalg as scipy_linalg


def complex_normal(*shape):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return real + 1j * imaginary


@pytest.fixture(autouse=True)
def _doubles():
    with murni.config.enable_x64():
        yield


@pytest.mark.parametrize("shape", [(7, 3), (3, 5), (60, 50)])
@pytest.mark.parametrize(("left", "transpose"), [(False, False), (False, True), (True, False), (True, True)])
def test_ormqr_its_batches_and_its_transpose_equal_products_with_q(shape, left, transpose):
    a, c = complex_normal(*shape), complex_normal(30, shape[0], 2)
    (packed, scales), q = scipy.linalg.qr(a, mode="raw")[0], scipy.linalg.qr(a)[0]
    q, c = q.conj().T if transpose else q, c if left else c.mT

    def both(c):
        product, pull = murni.vjp(lambda c: lax.linalg.ormqr(packed, scales, c, left=left, transpose=transpose), c)
        return product, *pull(c)

    for function in (murni.vmap(both), murni.jit(murni.vmap(both))):
        np.testing.assert_allclose(function(c), (q @ c, q.T @ c) if left else (c @ q, c @ q.T), atol=1e-12)


@pytest.mark.parametrize("shape", [(6, 3), (3, 5)])
def test_qr_multiply_matches_scipy(shape):
    a = complex_normal(*shape)
    for mode, pivoting, conjugate, more in itertools.product(["left", "right"], *[[False, True]] * 2, [(), (2,)]):
        c = complex_normal(min(shape), *more) if mode == "left" else complex_normal(*more, shape[0])
        found, expected = (each.qr_multiply(a, c, mode, pivoting, conjugate) for each in (scipy_linalg, scipy.linalg))
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-12, strict=True)
    product, r = scipy_linalg.qr_multiply(a, np.ones((4, 2, shape[0])))
    assert (product.shape, r.shape) == ((4, 2, min(shape)), (min(shape), shape[1]))


TALL = {
    "qr": mnp.linalg.qr,
    "r": lambda a: scipy_linalg.qr(a, mode="r", pivoting=True)[0],
    "qr_multiply": lambda a: scipy_linalg.qr_multiply(a, a[:, 0]),
    "ormqr": lambda a: lax.linalg.ormqr(a, a[0], a, transpose=True),
}


@pytest.mark.parametrize("name", TALL)
def test_a_tall_matrix_costs_a_few_times_its_own_memory(name):
    a = mnp.asarray(complex_normal(100_000, 2).real)
    TALL[name](a[:3])
    tracemalloc.start()
    try:
        TALL[name](a)
        assert tracemalloc.get_traced_memory()[1] < 6 * a.nbytes
    finally:
        tracemalloc.stop()
    graph = murni.make_jaxpr(murni.grad(lambda a: murni.tree.leaves(TALL[name](a))[0].sum()))(a).graph
    assert max(var.type.size for op in all_ops(graph) for var in op.outputs) <= 2 * a.size


@pytest.mark.parametrize("size", [2, 3, 9])
@pytest.mark.parametrize("part", [np.real, np.asarray])
def test_compiled_reductions_of_small_matrices_equal_lapacks(size, part):
    a = part(complex_normal(20, size, size))
    a[0] = np.triu(a[0])  # It needs no reflection.

    def forms(a):
        return [*lax.linalg.hessenberg(a), *lax.linalg.tridiagonal(a), *lax.linalg.tridiagonal(a, lower=False)]

    for found, expected in zip(murni.jit(forms)(a), forms(a), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize("shape", [(2000, 3), (3, 2000)])
def test_the_slope_of_a_long_lu_needs_no_square_of_its_length(shape):
    def slope(a, da):
        return murni.jvp(factors, (a,), (da,))[1]

    def factors(a):
        return lax.linalg.lu(a)[0]

    a, da = complex_normal(2, *shape)
    expected = (factors(a + 1e-7 * da) - factors(a - 1e-7 * da)) / 2e-7
    np.testing.assert_allclose(murni.jit(slope)(a, da), expected, atol=1e-5)
    assert max(y.type.size for op in all_ops(traced(slope, *map(mnp.asarray, (a, da)))) for y in op.outputs) <= a.size


@pytest.mark.parametrize("shape", [(4, 3), (3, 7), (9, 9)])
def test_many_small_matrices_are_pivoted_as_by_lapack(shape):
    a = complex_normal(40, *shape)
    a[0], a[1], a[2] = 0, np.eye(*shape), a[2] * 1e300
    order = murni.jit(lambda a: lax.linalg.qr(a, pivoting=True)[2])(a)
    np.testing.assert_array_equal(order, [scipy.linalg.qr(x, pivoting=True)[2] for x in a])
