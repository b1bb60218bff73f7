"""What calls back into Python: printing, the debugger, callbacks and user-defined primitives."""

import bdb
import io
import logging

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from table import complexes, floats

import murni
from murni import debug, extend, lax
from murni import numpy as jnp
from murni.core.graph import all_ops
from murni.errors import VerificationError
from murni.testing import check_grads

X = floats(2, 3)


def test_print_formats_as_jax_does(capsys):
    def printed(m):
        def show(x):
            m.debug.print("{} {:.2f} {name} {tree} {{}} {}", x[0], x[1], x, name="n", tree={"a": x > 0}, ordered=True)

        m.block_until_ready(m.jit(show)(X[0]))
        jax.effects_barrier()
        return capsys.readouterr().out

    assert printed(murni) == printed(jax) != ""


def test_print_refuses_a_format_that_does_not_fit(caplog):
    with pytest.raises(ValueError, match="f-string"):
        debug.print("no field", X)
    with pytest.raises(KeyError, match="y"):
        murni.eval_shape(lambda x: debug.print("{y}", x=x), X)
    with pytest.raises(TypeError, match="format"):
        debug.print(X)
    with caplog.at_level(logging.INFO):
        murni.vmap(lambda i: debug.log("{0.dtype} {0:03d}", i))(jnp.arange(2))
    assert caplog.messages == ["int32 000", "int32 001"]


@pytest.mark.parametrize("transform", [lambda f: f, murni.jit, murni.grad, lambda f: murni.jit(murni.grad(f))])
def test_breakpoint_opens_pdb_on_concrete_values(transform):
    commands, output = io.StringIO("p float(state['y']), label\nlist\nup\np float(doubled)\ncontinue\n"), io.StringIO()

    def inner(x):
        state, label = {"y": x + 1}, "text"  # noqa: F841
        debug.breakpoint(stdin=commands, stdout=output, readrc=False)
        return state["y"]

    def outer(x):
        doubled = 2 * x
        return inner(doubled)

    transform(outer)(jnp.float32(3))
    for expected in ("(7.0, 'text')", "->\t        debug.breakpoint(", "outer()", "(Pdb) 6.0"):
        assert expected in output.getvalue()


def test_quitting_the_debugger_stops_the_program():
    with pytest.raises(bdb.BdbQuit):
        murni.jit(lambda x: debug.breakpoint(stdin=io.StringIO("quit\ny\n"), stdout=io.StringIO(), readrc=False))(X)


@pytest.mark.parametrize(
    ("method", "shapes"),
    [(None, [((3,), (3,))] * 2), ("expand_dims", [((2, 3), (1, 3))]), ("broadcast_all", [((2, 3), (2, 3))])],
)
@pytest.mark.parametrize("transform", [lambda f: f, murni.jit])
def test_pure_callback_under_vmap(transform, method, shapes):
    seen = []

    def on_host(x, y, operation):
        seen.append((x.shape, y.shape))
        return {"sum": operation(x, y)}

    def example(x):
        return murni.pure_callback(on_host, {"sum": x}, x, y=X[0], operation=np.add, vmap_method=method)["sum"]

    assert_allclose(transform(murni.vmap(example))(X), X + X[0])
    assert seen == shapes


def test_io_callback_runs_once_a_step_in_order():
    counter = iter(range(10))

    def draw(x):
        murni.io_callback(lambda: [next(counter), None][1], None)
        return x * murni.io_callback(lambda: np.float32(next(counter)), murni.ShapeDtypeStruct((), np.float32))

    assert murni.jit(murni.grad(lambda xs: lax.map(draw, xs).sum()))(X[0]).tolist() == [1, 3, 5]


def test_faulty_callbacks_raise():
    def call(function):
        return lambda x: murni.pure_callback(function, x, x).sum()

    with pytest.raises(TypeError, match="declared"):
        murni.jit(call(np.transpose))(X)
    with pytest.raises(ZeroDivisionError):
        murni.jit(call(lambda x: 1 / 0))(X)
    with pytest.raises(ValueError, match="no derivative"):
        murni.grad(call(np.sin))(X)
    with pytest.raises(TypeError, match="ShapeDtypeStruct"):
        murni.pure_callback(np.sin, (2, 3), X)


def same_shape(x, *_, **__):
    return x


def test_a_primitive_needs_only_numpy_code_and_a_shape():
    parts = extend.Primitive(
        "add",
        lambda x, y, axis: (np.sort(x + y, axis), np.argmax(x)),
        lambda x, y, axis: (x, murni.ShapeDtypeStruct((), np.int32)),
        multiple=True,
    )
    ordered, best = murni.jit(murni.vmap(lambda x: parts(x, X[0], axis=0)))(X)
    assert_allclose(ordered, np.sort(X + X[0], 1))
    assert (best.tolist(), best.dtype) == (X.argmax(1).tolist(), np.int32)
    assert murni.core.primitive.registry["add"] is murni.primitives.arithmetic.add
    with pytest.raises(NotImplementedError, match="defjvp"):
        murni.jvp(lambda x: parts(x, x, axis=0), (X,), (X,))


def test_a_primitive_with_every_rule():
    roll = extend.Primitive("roll", lambda x, by: np.roll(x, by, -1), same_shape)
    roll.defjvp(lambda primals, tangents, by: (roll(*primals, by=by), roll(*tangents, by=by)))
    roll.deftranspose(lambda cotangent, x, by: [roll(cotangent, by=-by)])
    roll.defbatch(lambda operands, batched, by: roll(*operands, by=by))
    function = murni.vmap(lambda x: roll(x * x, by=1) * x)
    check_grads(function, (X,), 2)
    assert "scan" not in [op.primitive.name for op in all_ops(murni.make_jaxpr(function)(X).graph)]
    roll.defexpand(lambda x, by: jnp.roll(x, by, -1))
    assert_allclose(murni.jit(function)(X), np.roll(X * X, 1, 1) * X, 1e-6)


def test_a_faulty_primitive_cannot_corrupt_arrays():
    x = jnp.asarray(X)
    with pytest.raises(ValueError, match="read-only"):
        extend.Primitive("writes", lambda x: np.negative(x, out=x), same_shape)(x)
    with pytest.raises(VerificationError, match="shape rule"):
        murni.jit(extend.Primitive("lies", np.transpose, same_shape))(x)
    kept = np.ones((2, 3), np.float32)
    result = extend.Primitive("shares", lambda x: kept, same_shape)(x)
    kept[:] = 0
    assert result.sum() == 6
    batched = extend.Primitive("batches", np.sin, same_shape)
    batched.defbatch(lambda operands, _: operands[0][0])
    with pytest.raises(VerificationError, match="batch rule"):
        murni.vmap(batched)(x)


def test_check_grads_accepts_right_derivatives():
    check_grads(lambda p, i: (jnp.tanh(p["w"] * p["b"])[i], i), ({"w": X, "b": 0.5}, 1), 2)
    check_grads(lambda z: (jnp.sin(z), abs(z)), (complexes(3),), 2)
    check_grads(jnp.exp, (jnp.asarray(X, np.float64),), 3, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(("mode", "name"), [("fwd", "jvp"), ("rev", "vjp")])
def test_check_grads_finds_a_wrong_derivative_of_either_order(mode, name):
    def with_slope(slope):
        function = murni.custom_jvp(jnp.sin)
        function.defjvps(lambda tangent, _, x: tangent * slope(x))
        return function

    with pytest.raises(AssertionError, match=f"The {name} of f "):
        check_grads(with_slope(lambda x: 1.2 * jnp.cos(x)), (X,), 1, [mode])
    flat = with_slope(lambda x: lax.stop_gradient(jnp.cos(x)))
    check_grads(flat, (X,), 1, [mode])
    with pytest.raises(AssertionError, match=f"The {name} of {name} of f "):
        check_grads(flat, (X,), 2, [mode])
