"""The formats and functions of `murni.sparse` against JAX's and SciPy's; their sizes; and their errors."""

import pickle

import jax
import jax.experimental.sparse as theirs
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import murni
from murni import lax, sparse
from murni import numpy as jnp
from murni.core import settings
from murni.core.graph import all_ops
from murni.sparse import BCOO, BCSR

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(2, 4, 5)) * (RNG.random((2, 4, 5)) < 0.4)).astype(np.float32)
A, V = X[0], np.arange(5, dtype=np.float32)
INNER = (([1], [1]), ([], []))
ROWS = {"start_indices": np.int32([[3], [0]]), "slice_sizes": (1, 5)}


def of(s, x=A, rows=False, **layout):
    """JAX compiles much less if all of a case is traced at once, and for that it needs to be told nse."""
    if s is theirs and "nse" not in layout:
        layout["nse"] = BCOO.fromdense(x, **layout).nse
    return (s.BCSR if rows else s.BCOO).fromdense(x, **layout)


# These must agree buffer for buffer.
STORED = {
    "fromdense": lambda s: of(s, X, n_batch=1, nse=14),
    "blocks": lambda s: of(s, X, n_dense=1),
    "rows": lambda s: of(s, X, True, n_batch=1),
    "scipy": lambda s: (s.BCOO.from_scipy_sparse(m := scipy.sparse.csr_array(A)), s.BCSR.from_scipy_sparse(m)),
    "sum_duplicates": lambda s: (of(s) + of(s, X[1])).sum_duplicates(nse=20),
    "sort_indices": lambda s: of(s).T.sort_indices(),
    "eye": lambda s: (s.eye(4, 6, 3), s.eye(3, k=-1, dtype=np.int32), s.empty((3, 4), nse=2)),
    "extract": lambda s: s.bcoo_extract(of(s), X[1] + 1),
    "bcsr_extract": lambda s: s.bcsr_extract((m := of(s, rows=True)).indices, m.indptr, X[1] + 1),
    "multiply_dense": lambda s: s.bcoo_multiply_dense(of(s), V),
    "sampled": lambda s: s.bcoo_dot_general_sampled(A, X[1], of(s, A[:, :4], nse=9).indices, dimension_numbers=INNER),
    "grad": lambda s: s.value_and_grad(lambda m, v: ((m @ v) ** 2).sum(), (0, 1))(of(s), V),
    "random": lambda s: s.random_bcoo((murni if s is sparse else jax).random.key(1), (2, 5, 6), n_batch=1),
}
# These must agree in format and value.
VALUES = {
    "operators": lambda s: (
        (jnp if s is sparse else jax.numpy).asarray(V) @ of(s).T * 2,
        of(s) - of(s, X[1]) / 2,
        abs(of(s)) ** 2,
        of(s).sum(),
        of(s).sum(0),
    ),
    "indexing": lambda s: (of(s)[1], of(s)[1:, ::2], of(s).reshape(10, 2), of(s).astype(np.int32)),
    "rows": lambda s: (of(s, rows=True) @ V, s.sparsify(lambda m: -m)(of(s, rows=True))),
    "dot": lambda s: (s.bcoo_dot_general(of(s), y, dimension_numbers=INNER) for y in (X[1], of(s, X[1]))),
    "bcsr_dot": lambda s: [s.bcsr_dot_general(of(s, rows=True), X[1], dimension_numbers=INNER)],
    "shapes": lambda s: (
        s.bcoo_transpose(of(s, X), permutation=(2, 0, 1)),
        s.bcoo_reshape(of(s), new_sizes=(2, 10), dimensions=(1, 0)),
        s.bcoo_squeeze(of(s, X[:1]), dimensions=[0]),
        s.bcoo_rev(of(s), (1,)),
        s.bcoo_broadcast_in_dim(of(s), shape=(3, 4, 5), broadcast_dimensions=(1, 2)),
        s.bcsr_broadcast_in_dim(of(s, rows=True), shape=(3, 4, 5), broadcast_dimensions=(1, 2)),
    ),
    "pieces": lambda s: (
        s.bcoo_slice(of(s), start_indices=(1, 0), limit_indices=(3, 5), strides=(1, 2)),
        s.bcoo_dynamic_slice(of(s), (3, 1), (2, 2)),
        s.bcoo_gather(of(s), dimension_numbers=jax.lax.GatherDimensionNumbers((1,), (0,), (0,)), **ROWS),
        s.bcoo_concatenate([of(s), of(s, X[1])], dimension=1),
        s.bcsr_concatenate([of(s, rows=True)] * 2, dimension=0),
    ),
    "arithmetic": lambda s: (
        s.bcoo_reduce_sum(of(s, X, n_batch=1), axes=(0, 2)),
        s.bcoo_multiply_sparse(of(s), of(s, X[1])),
        s.bcoo_conv_general_dilated(of(s, X[:1, :1]), V[None, None, :2], window_strides=(1,), padding="SAME"),
    ),
}


@pytest.mark.parametrize("name", STORED)
def test_buffers_are_those_of_jax(name):
    found, expected = murni.tree.leaves(STORED[name](sparse)), jax.tree.leaves(jax.jit(lambda: STORED[name](theirs))())
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert_allclose(x, y, 1e-5, 1e-6)


@pytest.mark.parametrize("name", VALUES)
def test_values_are_those_of_jax(name):
    expected = jax.jit(lambda: [(y, theirs.todense(y)) for y in VALUES[name](theirs)])()
    for x, (y, dense) in zip(VALUES[name](sparse), expected, strict=True):
        assert isinstance(x, getattr(sparse, type(y).__name__, murni.Array))
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert_allclose(sparse.todense(x), dense, 1e-5, 1e-6)


def test_time_and_memory_follow_the_entries():
    n, nse = 10**6, 3000
    mat = sparse.random_bcoo(murni.random.key(0), (n, n), nse=nse)
    assert len(np.unique(np.asarray(mat.indices), axis=0)) == nse
    mat = mat + sparse.eye(n, k=1 - n)
    peer = scipy.sparse.coo_array((np.asarray(mat.data), np.asarray(mat.indices).T), mat.shape).tocsr()
    rows = np.asarray(mat.indices[:9, 0])

    def f(scale):  # The pattern is known although the data is traced.
        m = mat * scale
        return m @ m.T, m * m.T + m, m[rows], m.reshape(n // 10, -1).reshape(n, n), m[5:, ::2]

    graph = murni.make_jaxpr(f)(1.0).graph
    assert max(var.type.size for op in all_ops(graph) for var in op.outputs) < 10 * nse
    for found, expected in zip(f(1.0), (peer @ peer.T, peer * peer.T + peer, peer[rows], peer, peer[5:, ::2])):
        found = found.sum_duplicates()
        assert found.nse == expected.nnz
        assert_allclose(found.data, expected[tuple(np.asarray(found.indices).T)], 1e-5)
    assert_allclose(BCSR.from_bcoo(mat) @ np.ones(n, np.float32), peer.sum(1), 1e-5)


def test_a_traced_product_takes_its_room_as_nse():
    def square(m, nse):
        return sparse.bcoo_dot_general(m, m, dimension_numbers=INNER, nse=nse)

    pairs = int(((A != 0).sum(0) ** 2).sum())
    assert_allclose(murni.jit(square, static_argnums=1)(of(sparse), pairs).todense(), A @ A.T, 1e-5)
    with pytest.raises(ValueError, match=f"There are {pairs} entries"):
        square(of(sparse), pairs - 1)
    with pytest.raises(MemoryError, match="close over"):
        murni.eval_shape(lambda m: m @ m, sparse.eye(10**5))


def test_vmap_and_scan_add_and_remove_batch_axes():
    stack = murni.vmap(lambda x: BCOO.fromdense(x, nse=12))(X)
    assert repr(stack) == "BCOO(float32[2, 4, 5], nse=12, n_batch=1)"
    assert_allclose(lax.map(lambda m: m @ V, BCSR.from_bcoo(stack)), X @ V, 1e-5)
    swapped = murni.vmap(lambda m: m, 1, 0)(of(sparse, X, n_batch=2))
    assert_array_equal(swapped.todense(), X.swapaxes(0, 1))
    for mapped in murni.vmap(lambda m: m.sum(), 1), murni.vmap(lambda m: m, 0, 1):
        with pytest.raises(ValueError, match="only map a batch axis"):
            mapped(stack)
    with pytest.raises(ValueError, match="n_batch=1"):
        murni.vmap(lambda m: m.sum())(of(sparse))


def test_checkify_sees_the_entries_and_not_the_padding():
    def message(f, *args):
        return murni.checkify.checkify(f, murni.checkify.all_checks)(*args)[0].get()

    assert message(lambda m, v: (m / v) @ m.T, of(sparse, nse=15), V + 1) is None
    assert message(lambda m: m / 0, of(sparse)) == "division by zero"
    assert message(sparse.sparsify(jnp.sqrt), -abs(of(sparse))) == "nan generated by primitive: sqrt."


def test_jacobians():
    for jacobian in sparse.jacfwd, sparse.jacrev:
        found, aux = jacobian(lambda m: (m @ V, 7), has_aux=True)(BCSR.fromdense(A))
        assert_allclose(found.todense(), np.eye(4)[:, :, None] * V * (A != 0))
        assert aux == 7


@pytest.mark.parametrize("dtype", ["bool", "int8", "bfloat16", "complex64"])
def test_dtypes(dtype):
    x = jnp.asarray(np.round(3 * A)).astype(dtype)
    mat = BCOO.fromdense(x, index_dtype=np.uint8)
    for f in lambda m: m + m, lambda m: m @ m.T, lambda m: m @ x.T, lambda m: m.sum(0), lambda m: jnp.tile(m, 60):
        found = sparse.todense(sparse.sparsify(f)(mat))
        assert found.dtype == f(x).dtype
        assert_array_equal(found, f(x))


def test_saving(tmp_path):
    mats = {"coo": of(sparse, X, n_batch=1), "csr": BCSR.fromdense(A)}
    murni.store.save(tmp_path / "mats", mats)
    for loaded in murni.store.load(tmp_path / "mats", murni.eval_shape(lambda: mats)), pickle.loads(pickle.dumps(mats)):
        assert_array_equal(loaded["coo"].todense(), X)
        assert_array_equal(loaded["csr"].todense(), A)


@sparse.sparsify
def growing(m):
    return lax.fori_loop(0, 2, lambda _, carry: carry + m[::-1], m)


@pytest.mark.parametrize(
    ("f", "error", "words"),
    [
        (lambda: of(sparse, nse=2), ValueError, "Raise nse"),
        (lambda: murni.jit(lambda x: of(sparse, x, nse=2))(A), ValueError, "Raise nse"),
        (lambda: of(sparse).sum_duplicates(nse=2), ValueError, "Raise nse"),
        (lambda: murni.jit(BCOO.fromdense)(A), murni.errors.ConcretizationTypeError, "Pass nse"),
        (lambda: BCOO(([1.0], [[0, 5]]), shape=(4, 5)), IndexError, "index 5 is out of bounds for axis 1"),
        (lambda: BCOO(([1.0, 2.0], [[0, 1]]), shape=(4, 5)), ValueError, r"shape \(1,\), not \(2,\)"),
        (lambda: BCOO(([1.0], [[0.0]]), shape=(4,)), TypeError, "must be integers"),
        (lambda: BCSR(([1.0], [7], [0, 1]), shape=(1, 5)), IndexError, "index 7"),
        (lambda: BCSR(([1.0], [0], [0, 2]), shape=(1, 5)), ValueError, "indptr must"),
        (lambda: of(sparse)[4], IndexError, "index 4"),
        (lambda: of(sparse) + 1, NotImplementedError, "does not keep zeros"),
        (lambda: sparse.sparsify(jnp.cumsum)(of(sparse)), NotImplementedError, "no sparse form"),
        (lambda: growing(of(sparse)), ValueError, "nse"),
        (lambda: jnp.asarray(of(sparse)), TypeError, "todense"),
        (lambda: of(sparse).update_layout(n_batch=1), sparse.SparseEfficiencyError, "on_inefficient"),
        (lambda: sparse.bcoo_todense(A), TypeError, "takes a BCOO"),
        (lambda: BCSR.fromdense(X), ValueError, "two sparse axes"),
    ],
)
def test_errors_name_the_line(f, error, words):
    with pytest.raises(error, match=words + r"(.|\n)*test_interface.py"):
        f()


def test_under_the_rules_of_jax_what_does_not_fit_is_dropped():
    with settings.using(strict=False, explicit_64=False):
        assert_array_equal(of(sparse, nse=2).todense(), of(theirs, nse=2).todense())
        assert_array_equal(BCOO(([1.0, 2.0], [[0], [2]]), shape=(2,)).todense(), [1, 0])
        corner = sparse.eye(10**5, k=1 - 10**5).reshape(10**4, 10**6)
        assert corner.indices.tolist() == [[10**4 - 1, 9 * 10**5]]
