"""Sparse operations against the same operations on dense arrays, in every layout, with duplicates and padding."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import murni
from murni import lax, sparse
from murni import numpy as jnp

pytestmark = pytest.mark.filterwarnings("ignore::murni.errors.RecompilationWarning")
SHAPE = (2, 3, 4)
LAYOUTS = [(n_batch, n_dense) for n_batch in range(4) for n_dense in range(4 - n_batch)]
V, W = np.float32([1, -2, 3, 0.5]), np.arange(24, dtype=np.float32).reshape(SHAPE) - 7.5


def example(seed, n_batch, n_dense, nse=7):
    """A BCOO with duplicates, negative indices and padding that holds NaN; and its dense form, made with NumPy."""
    rng, sizes = np.random.default_rng(seed), SHAPE[n_batch : 3 - n_dense]
    indices = rng.integers(0, sizes, (*SHAPE[:n_batch], nse, len(sizes)))
    data = rng.normal(size=(*SHAPE[:n_batch], nse, *SHAPE[3 - n_dense :])).astype(np.float32)
    dense = np.zeros(SHAPE, np.float32)
    for place in np.ndindex(indices.shape[:-1]):
        if place[-1] == 1 and sizes:
            indices[place][-1], data[place] = sizes[-1], 0
        else:
            dense[(*place[:-1], *indices[place])] += data[place]
        if place[-1] == 2:
            indices[place] -= np.array(sizes, int)
    mat = sparse.BCOO((data, indices), shape=SHAPE)
    return murni.tree.map(lambda x: jnp.where(x == 0, np.nan, x) if x.dtype == np.float32 else x, mat), dense


def densely(x):
    return np.asarray(sparse.todense(x))


def custom(x):
    f = murni.custom_jvp(jnp.sin)
    f.defjvp(lambda primals, tangents: (f(*primals), 3 * tangents[0] * primals[0]))
    return f(x)


SPARSE = {
    "transpose": lambda x, y: x.transpose(2, 0, 1),
    "swap": lambda x, y: x.transpose(1, 0, 2),
    "reshape": lambda x, y: x.reshape(4, 1, 6),
    "split an axis": lambda x, y: x.reshape(1, 6, 2, 2),
    "broadcast": lambda x, y: jnp.broadcast_to(x[:, :1, None], (2, 2, 3, 2, 4)),
    "slice": lambda x, y: x[1:, ::-2, 1::2],
    "nothing": lambda x, y: lax.slice_in_dim(x, 1, 1, axis=1).reshape(0, 5),
    "row": lambda x, y: x[1, 2],
    "dynamic_slice": lambda x, y: lax.dynamic_slice(x, (5, 1, 1), (1, 2, 2)),
    "rows": lambda x, y: x[np.array([[1, 0, 1]])],
    "gather": lambda x, y: x[:, np.array([2, 0, 2]), np.array([[1], [-1]])],
    "concatenate": lambda x, y: jnp.concatenate([x, y, x], 1),
    "stack": lambda x, y: jnp.stack([x, y + x]),
    "pad": lambda x, y: lax.pad(x, 0.0, [(0, 0, 0), (1, -1, 1), (0, 2, 0)]),
    "sums": lambda x, y: x.sum((0, 2)) + y.mean(2).sum(0),
    "extremes": lambda x, y: (-abs(x)).max(0) + y.min((0, 2))[:, None],
    "linear": lambda x, y: -2 * x - y / V + W * x[0],
    "nonlinear": lambda x, y: jnp.tanh(x) ** 2,
    "maximum": lambda x, y: jnp.maximum(x, y),
    "where": lambda x, y: jnp.where(x > 0, y, 0) + jnp.where(W > 0, x, y),
    "relu": lambda x, y: murni.nn.relu(x),
    "custom": lambda x, y: custom(x),
    "times": lambda x, y: x * y,
    "times, broadcast": lambda x, y: x[:, :1] * y[0],
    "matmul": lambda x, y: x @ y.transpose(0, 2, 1),
    "tensordot": lambda x, y: jnp.tensordot(x, y, (1, 1)),
    "convolution": lambda x, y: lax.conv(x, y[..., :2], (2,), "SAME"),
    "scan": lambda x, y: lax.scan(lambda c, row: (c * 2, row * V), x, y)[1],
    "while": lambda x, y: lax.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + jnp.sin(s[1])), (0, x))[1],
    "cond": lambda x, y: lax.cond(x.sum() > 0, murni.jit(jnp.add), lambda x, y: y, x, y),
}
DENSE = {
    "matvec": lambda x, y: x @ V,
    "from the left": lambda x, y: W[0].T @ x,
    "einsum": lambda x, y: jnp.einsum("bij,bkj->kbi", x, W),
    "outer": lambda x, y: jnp.einsum("bij,k->jkbi", x, V),
    "plus dense": lambda x, y: W - x,
    "total": lambda x, y: (x * y).sum(),
    "todense": lambda x, y: jnp.cos(sparse.todense(x)),
    "dense kernel": lambda x, y: lax.conv(x, W[..., :2], (1,), "VALID"),
}
CASES = SPARSE | DENSE


def pairs(layouts):
    for seed, layout in enumerate(layouts):
        yield zip(example(seed, *layout), example(seed + 50, *(layout if seed % 2 else LAYOUTS[seed * 7 % 10])))


@pytest.mark.parametrize("name", CASES)
def test_every_layout(name):
    for mats, dense in pairs(LAYOUTS):
        found = sparse.sparsify(CASES[name])(*mats)
        assert isinstance(found, sparse.BCOO) == (name in SPARSE)
        assert_allclose(densely(found), CASES[name](*map(jnp.asarray, dense)), 1e-5, 1e-5, err_msg=str(mats))


@pytest.mark.parametrize("name", CASES)
def test_gradients_with_traced_indices(name):
    def loss(x, y):
        return jnp.sin(sparse.todense(CASES[name](x, y))).sum()

    ((mats, dense),) = pairs([LAYOUTS[len(name) % 2 * 5]])
    traced = murni.make_jaxpr(sparse.value_and_grad(sparse.sparsify(loss), (0, 1)))(*mats).graph
    value, dx, _, dy, _ = traced(*murni.tree.leaves(mats))
    expected, gradients = murni.value_and_grad(loss, (0, 1))(*dense)
    assert_allclose(value, expected, 1e-4, 1e-5)
    for found, mat, gradient in zip((dx, dy), mats, gradients):
        assert_allclose(found, sparse.bcoo_extract(mat, gradient, assume_unique=True).data, 1e-4, 1e-4)


@pytest.mark.parametrize("name", ["gather", "linear", "maximum", "matmul", "einsum", "while"])
def test_compiled_batched_and_sharded(name):
    f = sparse.sparsify(CASES[name])
    mats, dense = zip(*(example(seed, 0, 0, nse=8) for seed in range(4)))
    stack = murni.tree.map(lambda *leaves: jnp.stack(leaves), *mats)
    assert (stack.shape, stack.n_batch) == ((4, *SHAPE), 1)
    mesh, mapped = murni.make_mesh((2,), ("i",)), murni.jit(murni.vmap(f, (0, None)))
    expected = np.stack([CASES[name](jnp.asarray(x), jnp.asarray(dense[0])) for x in dense])
    assert_allclose(densely(mapped(stack, mats[0])), expected, 1e-5, 1e-5)
    placed = murni.device_put((stack, mats[0]), murni.NamedSharding(mesh, murni.P("i")))  # By batch, and by entry.
    assert_allclose(densely(mapped(*placed)), expected, 1e-5, 1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_storage_changes_no_value(layout):
    mat, dense = example(3, *layout)
    moved = [mat.update_layout(n_batch=b, n_dense=d, on_inefficient=None) for b, d in LAYOUTS]
    assert [(x.n_batch, x.n_dense) for x in moved] == LAYOUTS
    made = sparse.BCOO.fromdense(dense, n_batch=layout[0], n_dense=layout[1], nse=30)
    for other in *moved, made, mat.sort_indices(), mat.sum_duplicates(), sparse.bcoo_extract(mat, dense):
        assert_allclose(other.todense(), dense, 1e-5, 1e-6)
    if mat.n_sparse == 2:
        assert_allclose(sparse.BCSR.from_bcoo(mat).todense(), dense, 1e-5, 1e-6)
