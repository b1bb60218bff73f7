"""The less usual arguments that transformations and control flow take, and those that they refuse."""

import operator
import types
import warnings

import numpy as np
import pytest

import murni
import murni.numpy as jnp
from murni import lax
from murni.core import settings


def test_floating_bounds_count_up_to_the_end():
    def total(upper):
        return lax.fori_loop(0.5, upper, lambda i, total: total + i, 0.0)

    assert total(3.2) == murni.jit(total)(3.2) == 4.5


def test_a_loop_without_jit_leaves_numpy_data_alone():
    start = np.zeros(2, np.float32)
    with murni.disable_jit():
        assert lax.while_loop(lambda x: x[0] < 3, lambda x: operator.iadd(x, 1), start)[0] == 3
    assert not start.any()


def test_the_transpose_of_an_integer_function():
    (found,) = murni.linear_transpose(lambda x: 5 * x.sum() - x[0], jnp.arange(3))(2)
    assert found.dtype == jnp.int32 and found.tolist() == [8, 10, 10]
    with pytest.raises(TypeError, match="integer results"):
        murni.linear_transpose(lambda x: x * 1.5, 1)


def test_the_gradient_of_psum_is_the_same_for_all_examples():
    gradient = murni.grad(lambda x: 2 * lax.psum(x, "b"))
    assert murni.vmap(gradient, axis_name="b", out_axes=None)(jnp.ones(3)) == 6


def test_the_tangent_of_an_integer_needs_its_shape():
    with pytest.raises(TypeError, match=r"float32\[4,4\]"):
        murni.linearize(jnp.sum, jnp.arange(3))[1](jnp.ones((4, 4)))


def test_a_backward_rule_may_give_one_array_for_a_tree_but_no_tree_for_an_array():
    def gradient(wrap, argument):
        f = murni.custom_vjp(lambda p: 3 * sum(murni.tree.leaves(p)))
        f.defvjp(lambda p: (f(p), None), lambda _, g: (wrap(3 * g),))
        return murni.grad(f)(argument)

    assert gradient(lambda g: g, {"v": 1.0, "w": 2.0}) == {"v": 3, "w": 3}
    with pytest.raises(TypeError, match="is a dict"):
        gradient(lambda g: {"w": g}, 1.0)


def test_anything_with_a_shape_and_a_dtype_describes_an_array():
    duck = types.SimpleNamespace(shape=(2, 3), dtype=np.dtype("float32"))
    assert murni.eval_shape(jnp.transpose, duck) == murni.ShapeDtypeStruct.like(duck).update(shape=(3, 2))
    assert murni.ShapeDtypeStruct.like(1.0).weak_type
    assert murni.linear_transpose(jnp.sum, duck)(1.0)[0].shape == (2, 3)


def test_checkpoint_takes_static_names():
    power = murni.checkpoint(lambda x, n: x**n if n > 1 else x, static_argnames="n")
    assert murni.grad(power)(2.0, n=3) == 12


def test_indices_and_shifts_may_be_wrapped_arrays():
    def wrapped(x):
        return types.SimpleNamespace(__jax_array__=lambda: jnp.asarray(x))

    x, eye = np.arange(3), np.eye(2)
    assert jnp.roll(x, wrapped(1)).tolist() == [2, 0, 1] and jnp.delete(x, wrapped([1])).tolist() == [0, 2]
    assert jnp.put_along_axis(wrapped(x), wrapped([1]), 7, 0, inplace=False).tolist() == [0, 7, 2]
    for name in ("diag_indices_from", "tril_indices_from", "triu_indices_from"):
        np.testing.assert_array_equal(getattr(jnp, name)(wrapped(eye)), getattr(np, name)(eye))


def test_an_infinity_starts_a_pooling_of_integers():
    assert lax.reduce_window(jnp.arange(4) - 9, -np.inf, lax.max, (2,), (2,)).tolist() == [-8, -6]


def test_a_looped_factorisation_with_64_bit_defaults():
    a = np.eye(8) + 0.1
    with settings.using(x64=True):
        found = murni.jit(murni.vmap(jnp.linalg.cholesky))(np.stack([a] * 32))
    np.testing.assert_allclose(found[0], np.linalg.cholesky(a))


def test_warnings_go_by_whose_code_it_is_and_not_by_where_it_is_installed():
    source = """
def twice(key):
    return murni.random.normal(key) + murni.random.normal(key)
def run():
    murni.jit(twice)(murni.random.key(0))
    for _ in range(9):
        murni.jit(lambda x: x + 1)(1.0)
"""

    def categories(file, module):
        exec(compile(source, file, "exec"), names := {"murni": murni, "__name__": module})
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            names["run"]()
        return {warning.category for warning in caught} - {ResourceWarning}  # Of other tests' garbage.

    both = {murni.errors.KeyReuseWarning, murni.errors.RecompilationWarning}
    for folder in ("/project", "/env/site-packages"):
        assert categories(f"{folder}/mine/a.py", "mine.a") == both
        assert not categories(f"{folder}/optax/a.py", "optax.a")
