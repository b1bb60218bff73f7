"""Errors name the user's line and the argument's path, and show none of Murni's frames."""

import re

import pytest

import murni
from murni import errors, lax
from murni import numpy as jnp

X = jnp.ones(3)
PARAMS = {"w": jnp.ones((3, 4)), "b": jnp.ones(5)}
TRANSFORMS = {
    "jit": murni.jit,
    "grad": murni.grad,
    "vmap": lambda f: murni.vmap(f, None, axis_size=2),
    "all three": lambda f: lambda params, x: murni.jit(murni.vmap(murni.grad(f), (None, 0)))(params, x[None]),
}


def fails(error, call, *parts):
    with pytest.raises(error, match="(?s)" + ".*".join(map(re.escape, parts))) as caught:
        call()
    assert not [entry for entry in caught.traceback if "/src/murni/" in str(entry.path)]
    assert str(caught.value).count(f"\n  at {__file__}:") == 1


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_shape_error(transform):
    def affine(params, x):
        return x @ params["w"] + params["b"]

    def contraction(params, x):
        return jnp.einsum("ij,j->i", params["w"], x)

    fails(TypeError, lambda: transform(affine)(PARAMS, X), "(4,), (5,)", "params['b'] is float32[5]", "return x @")
    fails(ValueError, lambda: transform(contraction)(PARAMS, X), "params['w'] is float32[3,4]", "return jnp.einsum")


def test_a_computed_operand_is_traced_back_to_its_arguments():
    def model(params, x):
        hidden = x @ params["w"]
        return hidden.reshape(5)

    fails(TypeError, lambda: murni.jit(model)(PARAMS, X), "hidden is float32[4], and depends on params['w'], x")


def test_a_python_if():
    def choose(carry, x):
        return (carry if x["flag"] > 0 else -carry), None

    error = errors.TracerBoolConversionError
    fails(error, lambda: lax.scan(choose, 0.0, {"flag": X}), "lax.cond", "depends on xs['flag']", "return (carry if")
    fails(error, lambda: murni.vmap(choose, (None, 0))(0.0, {"flag": X}), "of choose are x['flag']", "return (carry")
    fails(error, lambda: lax.fori_loop(0, 3, lambda i, x: x if i else -x, X), "depends on the index")


LOOPS = {
    "scan": lambda body, carry: lax.scan(lambda carry, _: (body(carry), None), carry, length=2),
    "while_loop": lambda body, carry: lax.while_loop(lambda _: True, body, carry),
    "fori_loop": lambda body, carry: lax.fori_loop(0, 2, lambda _, carry: body(carry), carry),
}


@pytest.mark.parametrize(("name", "loop"), LOOPS.items(), ids=LOOPS)
def test_a_mismatched_carry(name, loop):
    shorter, renamed = lambda carry: {"h": carry["h"][:2]}, lambda carry: {"g": carry["h"]}
    fails(TypeError, lambda: loop(shorter, {"h": X}), f"{name}: the carry['h'] goes in as float32[3]", "float32[2]")
    fails(TypeError, lambda: loop(renamed, {"h": X}), name, "in as {'h': float32[3]} and comes out as {'g'")


def test_a_leaked_tracer():
    box = []
    murni.jit(lambda params: box.append(params["b"] * 2))(PARAMS)
    use = murni.jit(lambda x: x + box[0].sum())
    fails(errors.UnexpectedTracerError, lambda: use(X), "escaped from jit", "box.append", "depends on params['b']")


def test_an_index_in_a_compiled_loop():
    total = murni.jit(lambda x: lax.fori_loop(0, 5, lambda i, total: total + x[i], 0.0))
    fails(IndexError, lambda: total(X), "index 3", "size 3", "mode='clip'", "total + x[i]")


def test_a_shape_that_depends_on_data():
    fails(errors.NonConcreteBooleanIndexError, lambda: murni.vmap(lambda x: x[x > 0])(X), "where(mask, x, 0)")
    fails(errors.ConcretizationTypeError, lambda: murni.vmap(jnp.nonzero)(X[None]), "with size=")


def test_the_users_own_errors_are_left_alone():
    def model(x):
        raise ValueError("mine")

    with pytest.raises(ValueError, match=r"^mine$"):
        murni.jit(model)(X)
