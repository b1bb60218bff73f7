"""`murni.export`. The alias's tests compare the rest with JAX."""

import numpy as np
import pytest

import murni
from murni import ShapeDtypeStruct, export, jit
from murni.compat import _jaxprs
from murni.errors import InconclusiveDimensionOperation


def test_an_equation_makes_a_division_exact():
    (n,) = export.symbolic_shape("n", constraints=["mod(n, 4) == 0"])
    found = murni.eval_shape(
        lambda x: (x.reshape(4, -1), x.reshape(-1, 4).reshape(-1) + x), ShapeDtypeStruct((n,), "f")
    )
    assert [str(x.shape) for x in found] == ["(4, floordiv(n, 4))", "(n,)"]


def test_what_constraints_imply_holds_for_all_sizes_that_meet_them():
    rng, decided = np.random.default_rng(0), 0
    grid = dict(zip("abc", np.indices((14, 14, 14)).reshape(3, -1) + 1))
    terms = ["a", "b", "c", "2*a", "b + 3", "c - 2", "a*b", "a + c", "b // 2", "c % 3", "4", "9"]
    for _ in range(90):
        constraints = [" ".join([rng.choice(terms), rng.choice([">=", "<=", "=="]), rng.choice(terms)]) for _ in "12"]
        meets = np.all([np.broadcast_to(eval(text, {}, grid), 14**3) for text in constraints], 0)
        try:
            names = dict(zip("abc", export.symbolic_shape("a, b, c", constraints=constraints)))
        except ValueError as error:
            assert not meets.any() or "without end" in str(error), constraints
            continue
        for text in (f"{rng.choice(terms)} >= {rng.choice(terms)}" for _ in range(8)):
            if type(answer := eval(text, {}, names)) is bool:
                assert np.all((eval(text, {}, grid) == answer) | ~meets), (constraints, text)
                decided += 1
    assert decided > 150


def test_max_dim_and_min_dim_give_shapes_under_jit():
    def function(x, y):
        return x[: export.min_dim(x.shape[0], y.shape[0])], murni.numpy.ones(export.max_dim(x.shape[0], 4))

    for n, m in ((3, 5), (7, 2)):
        found = jit(function, shapes=("n", "m")).lower(np.ones(n), np.ones(m)).out_info
        assert [x.shape for x in found] == [(min(n, m),), (max(n, 4),)]


SPEC = export.symbolic_args_specs(np.ones((2, 3)), "b, _")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: export.symbolic_shape("b, _"), ValueError, "Pass like="),
        (lambda: export.symbolic_shape("n", constraints=["n >= 4", "n <= 3"]), ValueError, "No sizes"),
        (lambda: export.symbolic_shape("n", constraints=["n > 4"]), ValueError, "with >=, <= or =="),
        (lambda: export.symbolic_args_specs({"x": np.ones(2)}, "b, n"), ValueError, r"args\['x'\].*has 1 axes"),
        (lambda: SPEC.shape[0] + export.symbolic_shape("b")[0], ValueError, "same scope="),
        (lambda: murni.eval_shape(lambda x: x if x.shape[0] > 2 else 0, SPEC), InconclusiveDimensionOperation, "cond"),
        (lambda: murni.explain(abs, SPEC), TypeError, "a number for every size"),
        (lambda: jit(abs).lower(SPEC).compile(), TypeError, "a number for every size"),
    ],
)
def test_mistakes_are_refused_with_the_line(call, error, message):
    with pytest.raises(error, match=rf"(?s){message}.*test_export\.py"):
        call()


def test_a_jaxpr_defines_new_lengths_each_time_it_runs():
    x, closed = np.float32([1, -2, 3]), _jaxprs.make_jaxpr(lambda x: 2 * x[x > 0])(np.ones(3, "f"))
    run = _jaxprs.jaxpr_as_fun(closed)
    for twice in (plain := lambda x: run(x) + run(-x), jit(plain)):
        assert [y.tolist() for y in twice(x)] == [[2, 6], [4]]

    def bound(x):
        values = {closed.invars[0]: x}
        return _jaxprs.interpret(closed.eqns, values, closed.outvars, lambda p, xs, params: p.bind(*xs, **params))

    assert jit(bound)(x)[0].tolist() == [2, 6]
    for refused in (bound, jit(lambda x: bound(x) + bound(-x))):
        with pytest.raises(NotImplementedError, match="Use eval_jaxpr"):
            refused(x)
