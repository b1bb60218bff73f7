"""Small factorisations expand into loops that leave nothing for Python, and that agree with LAPACK."""

import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import lax
from murni.core.array import from_numpy
from murni.core.graph import all_ops, map_subgraphs
from murni.core.staging import graph_of
from murni.scipy import linalg as scipy_linalg


def expanded(graph):
    def apply(op, operands):
        if op.primitive.expand:
            made = []

            def expansion(*values):
                made.append(op.primitive.expand(*values, **op.params))
                return [] if made[0] is NotImplemented else made[0] if op.primitive.multiple else made

            inner = graph_of(expansion, [x.type for x in operands])
            if made[0] is not NotImplemented:
                return expanded(inner)(*operands)
        results = op.primitive.bind(*operands, **map_subgraphs(op.params, expanded))
        return results if op.primitive.multiple else [results]

    return graph_of(lambda *values: graph.run(values, apply), graph.input_types)


def expansion_of(function, a):
    return expanded(graph_of(lambda x: murni.tree.leaves(function(x)), [a.type]))


def interpreted(graph, a):
    with murni.disable_jit():  # The table covers compiled code.
        return graph(a)


def host_primitives(graph):
    return {op.primitive.name for op in all_ops(graph) if op.primitive.on_host}


def random(shape, dtype):
    real, imaginary = np.random.default_rng(shape).normal(size=(2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real, dtype)


def in_a_loop(function):
    return lambda a: lax.scan(lambda _, x: (None, function(x)), None, a[None])[1]


def gram(a):
    return a @ a.mT.conj() + mnp.eye(a.shape[-2], dtype=a.dtype)


def assert_agrees_with_lapack(function, data):
    a = from_numpy(data, data.dtype)
    graph = expansion_of(function, a)
    assert not host_primitives(graph)
    tolerance = 5000 * np.finfo(data.dtype).eps
    for found, expected in zip(interpreted(graph, a), murni.tree.leaves(function(a)), strict=True):
        assert found.dtype == expected.dtype
        np.testing.assert_allclose(found, expected, tolerance, tolerance)


FUNCTIONS = {
    "cholesky": lambda a: mnp.linalg.cholesky(gram(a)),
    "lu": lax.linalg.lu,
    "solve": lambda a: mnp.linalg.solve(gram(a), a),
    "lu_solve": lambda a: scipy_linalg.lu_solve(scipy_linalg.lu_factor(a @ gram(a.mT) @ a.mT + gram(a)), a, 1),
    "gradient of det": murni.grad(lambda a: mnp.linalg.det(gram(a) / a.size).real.sum()),
    "qr": lambda a: mnp.linalg.qr(a, "complete"),
    "tridiagonal_solve": lambda a: lax.linalg.tridiagonal_solve(a[..., 0], a[..., -1], a[..., ::-1, 0] + 1, a),
    "eigh": in_a_loop(lambda a: mnp.linalg.eigh(a @ a.mT.conj() + mnp.diag(mnp.arange(a.shape[-2])))),
    "svd": in_a_loop(lambda a: mnp.linalg.svd(a, full_matrices=False)),
    "svdvals": mnp.linalg.svdvals,
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("shape", "dtype"), [((1, 1), "f4"), ((2, 3), "f8"), ((2, 6, 5), "c16"), ((4, 4), "f4")])
def test_loops_agree_with_lapack(name, shape, dtype):
    assert_agrees_with_lapack(FUNCTIONS[name], random(shape, dtype))


@pytest.mark.parametrize("name", ["cholesky", "lu", "solve", "qr"])
def test_only_large_matrices_go_to_the_host(name):
    assert_agrees_with_lapack(FUNCTIONS[name], random((32, 32), "f8"))
    assert host_primitives(expansion_of(FUNCTIONS[name], mnp.ones((33, 33))))


AWKWARD = {
    "zero": np.zeros((3, 3)),
    "identity": np.eye(3),
    "rank one": np.ones((3, 3)),
    "zero column": np.array([[0, 0, 0], [0, 1, 2], [0, 2, -3.0]]),
    "huge": 1e30 * np.array([[2, 1, 0], [1, 2, 1], [0, 1, 2.0]]),
    "tiny": 1e-30 * np.array([[0, 1, 0], [1, 0, 1], [0, 1, 0.0]]),
}


def test_awkward_matrices_are_rebuilt_from_unitary_factors():
    def factors(a):
        (w, v), (u, s, vh), (q, r), (p, low, up) = (
            *(f(a) for f in (mnp.linalg.eigh, mnp.linalg.svd, mnp.linalg.qr)),
            scipy_linalg.lu(a),
        )
        return [v * w @ v.T, u * s @ vh, q @ r, p @ low @ up], [x @ x.T for x in (v, u, vh, q)]

    graph = expansion_of(in_a_loop(factors), mnp.ones((3, 3)))
    for name, data in AWKWARD.items():
        results = np.asarray([np.asarray(x)[0] for x in interpreted(graph, from_numpy(data))])
        np.testing.assert_allclose(results[:4], [data] * 4, atol=1e-5 * abs(data).max(), err_msg=name)
        np.testing.assert_allclose(results[4:], [np.eye(3)] * 4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("name", ["eigvalsh", "svdvals"])
def test_loops_give_nan_for_one_bad_matrix_only(name, bad):
    data = random((2, 3, 3), "f4")
    data[0, 2, 1] = bad
    assert_agrees_with_lapack(getattr(mnp.linalg, name), data)


def test_cholesky_loops_fail_as_lapack_does():
    data = np.array(
        [np.eye(3), np.diag([1, -1, 1]), np.diag([1, 0, 1]), np.diag([1, 1, 0]), np.diag([np.nan, 1, 1])], "f4"
    )
    assert_agrees_with_lapack(mnp.linalg.cholesky, data)
