"""The `shapes=` that a RecompilationWarning shows."""

import ast
import re
import warnings
from typing import NamedTuple

import numpy as np
import pytest

from murni import ShapeDtypeStruct, debug, jit, nn
from murni.errors import RecompilationWarning

LENGTHS = [(17, 3), (19, 5), (23, 3), (18, 6), (21, 7), (27, 5), (20, 3), (25, 9), (31, 6), (22, 11)]


def ones(*shape):
    return ShapeDtypeStruct(shape, "float32")


class Batch(NamedTuple):
    tokens: np.ndarray
    weight: float


class Cloud(nn.Module):
    points: np.ndarray
    centre: np.ndarray
    name: str


def traces_and_warnings(options, call):
    """How often a function of any arguments is traced for the calls, and what that warns of."""
    traces = []

    def function(first, second=None, *rest, last=None):
        traces.append(None)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jitted = jit(function, **options)
        for n, m in LENGTHS:
            call(jitted.lower, n, m)
    assert all(warning.category is RecompilationWarning for warning in caught)
    return len(traces), [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("call", "options", "expected"),
    [
        (lambda f, n, m: f(ones(n)), {}, "n"),
        (lambda f, n, m: f({"x": ones(m, n, 3), "y": ones(m, n), "name": "a"}), {}, "n, m, ..."),
        (lambda f, n, m: f([ones(3, 3)] * 2, ones(m, n), ones(m), 1.0), {}, (None, "n, m", "n", None)),
        (lambda f, n, m: f(ones(n + 1), ones(n), ones(2 * n + 3, 1, 1)), {}, ("n + 1", "n", "2*n + 3, ...")),
        (lambda f, n, m: f([ones(2, n), ones(n)], (ones(4), ones(2, n))), {}, ("..., n", (None, "_, n"))),
        (lambda f, n, m: f(Batch(ones(n), 1.0), last=ones(m)), {}, {"first": {"tokens": "n"}, "last": "m"}),
        (lambda f, n, m: f({"cloud": Cloud(ones(n, 3), ones(3), "a")}), {}, {"first": {"cloud": {"points": "n, _"}}}),
        (lambda f, n, m: f(3, ones(n)), {"static_argnums": 0}, (None, "n")),
        (lambda f, n, m: f(ones(n), last=(1, 2)), {"static_argnames": "last"}, {"first": "n"}),
        (lambda f, n, m: f(ones(m, n), ones(m)), {"shapes": ("n, _", "n")}, ("n, m", "n")),
        (lambda f, n, m: f(ones(2 * (n - 17)), ones(n - 17, m + n)), {"shapes": ("2*b", "b, _")}, ("2*b", "b, n")),
    ],
)
def test_the_warning_shows_the_shapes_that_end_it(call, options, expected):
    _, (message,) = traces_and_warnings(options, call)
    assert ast.literal_eval(re.search(r"shapes=(.*)\. Or pad", message)[1]) == expected
    is_once_empty = "2*b" in expected
    assert traces_and_warnings(options | {"shapes": expected}, call) == (1 + is_once_empty, [])


def test_what_shapes_cannot_mend_gets_another_remedy():
    _, (message,) = traces_and_warnings({}, lambda f, n, m: f(ones(*[1] * n)))
    assert "one number of axes" in message and "shapes=" not in message
    _, (message,) = traces_and_warnings({"shapes": "n"}, lambda f, n, m: f(ones(n), str(n)))
    assert "static value second" in message and "shapes=" not in message
    with debug.nans():
        assert traces_and_warnings({"shapes": "n"}, lambda f, n, m: f(ones(n)))[1] == []


def test_a_spec_by_name_must_name_a_child():
    with pytest.raises(ValueError, match=r"no 'token'. Choose from \['tokens', 'weight'\]"):
        jit(lambda batch: 0, shapes=({"token": "n"},))(Batch(np.ones(3), 1.0))


def test_a_spec_for_a_static_argument_is_not_shifted_by_a_default():
    traces = []
    jitted = jit(lambda power, x, y=None: traces.append(None), shapes=(None, "n"), static_argnums=0)
    jitted.lower(2, ones(3)), jitted.lower(2, ones(5))
    assert len(traces) == 1
