"""`jit`: when it traces again, its generated fast path, donation, and its errors."""

import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest

import murni
from murni import errors, tree_util
from murni import numpy as jnp

ONES = jnp.ones(2)
SCALE = 2.0
Pair = collections.namedtuple("Pair", "first second")
Other = collections.namedtuple("Other", "first second")


@tree_util.register_dataclass
@dataclasses.dataclass
class Tagged:
    value: object
    tag: object = dataclasses.field(metadata={"static": True})


def warm(function, *args, **kwargs):
    """The result once the fast path is in use, which must be that of the first call."""
    first, *_, last = (function(*args, **kwargs) for _ in range(3))
    assert repr(first) == repr(last)
    return last


def test_it_traces_once_for_each_signature():
    seen = []
    function = murni.jit(lambda x: seen.append(x.type) or x)
    for x in [ONES, ONES + 1, np.ones(2), jnp.ones(3), ONES.astype(int), 1.0, 2.0, jnp.float32(1), ONES]:
        warm(function, x)
    assert len(seen) == len(set(seen)) == 5


def test_static_arguments_differ_by_type():
    function = murni.jit(lambda x, value: repr(value), static_argnums=1)
    for value in [0, 0.0, -0.0, False, (0,), (0.0,), [0], None, "0", {"a": 0}, {"a": False}, 0]:
        assert warm(function, ONES, value) == warm(function, ONES, value=value) == repr(value)


def test_a_static_list_that_is_changed_traces_again():
    function, sizes = murni.jit(lambda sizes: jnp.zeros(tuple(sizes)), static_argnums=0), [2]
    warm(function, sizes)
    sizes.append(3)
    assert function(sizes).shape == (2, 3)


def test_bad_choices_of_arguments_are_refused():
    for options in ({"static_argnames": "sise"}, {"static_argnums": 2}, {"donate_argnums": -3}):
        with pytest.raises(ValueError, match=r"no argument.*\['x', 'size'\]"):
            murni.jit(lambda x, size: x, **options)
    with pytest.raises(TypeError, match=r"float32\[2\] array cannot be a static value"):
        murni.jit(lambda x: x, static_argnums=0)(ONES)


def test_leaves_that_are_no_arrays_are_static():
    function = murni.jit(lambda layer: {"y": layer["f"](layer["x"]), "name": layer["name"]})
    for f, name, expected in [(jnp.negative, "a", -1), (jnp.square, "a", 1), (jnp.square, "b", 1)]:
        result = warm(function, {"f": f, "x": ONES, "name": name})
        assert (result["y"][0], result["name"]) == (expected, name)


def test_the_fast_path_notices_every_change_of_structure():
    function = murni.jit(lambda tree: tree)
    trees = [
        *((ONES, ONES), [ONES, ONES], (ONES,), (ONES, ONES, ONES), Pair(ONES, ONES), Other(ONES, ONES), (ONES, None)),
        *((ONES, "text"), (ONES, (ONES,)), {"a": ONES}, {"b": ONES}, {"a": ONES, "b": ONES}, None, "text", ONES, ()),
        *(collections.OrderedDict(a=ONES), Tagged(ONES, 1), Tagged(ONES, 1.0), Tagged(ONES, 2), Tagged(None, 2)),
    ]
    for before in trees:
        for after in trees:
            warm(function, before)
            assert repr(function(after)) == repr(after)


def test_keys_never_become_code():
    key = "'] + 1 / 0 #\n"
    assert list(warm(murni.jit(lambda **kwargs: kwargs), **{key: ONES})) == [key]


def test_rebound_globals_and_closure_variables_trace_again(monkeypatch):
    offset = 1.0

    def helper(x):
        return x * SCALE + offset

    function = murni.jit(lambda x: helper(x))
    assert warm(function, 1.0) == 3
    offset = jnp.float32(5)
    assert warm(function, 1.0) == 7
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    assert function(1.0) == 15


class Scaled(murni.nn.Module):
    weight: murni.Array

    def __call__(self, x):
        return self.weight * x * SCALE


@pytest.mark.parametrize("argument", [lambda x: x * SCALE, Scaled(ONES)], ids=["function", "module"])
def test_a_rebound_global_that_an_argument_reads_traces_again(argument, monkeypatch):
    apply = murni.jit(lambda function, x: function(x))
    assert warm(apply, argument, ONES).tolist() == [2, 2]
    monkeypatch.setitem(globals(), "SCALE", 10.0)
    assert apply(argument, ONES).tolist() == [10, 10]


def test_a_rebinding_reaches_through_an_inner_jit():
    offset = 1.0
    inner = murni.jit(lambda x: x + offset)
    outer = murni.jit(murni.vmap(inner))
    warm(outer, ONES)
    offset = 2.0
    assert outer(ONES).tolist() == [3, 3]


def test_a_trace_counter_does_not_cause_traces():
    count = 0

    @murni.jit
    def function(x):
        nonlocal count
        count += 1
        return x

    warm(function, ONES)
    assert count == 1


def test_settings_are_part_of_the_signature():
    function = murni.jit(lambda i: jnp.arange(3.0)[i])
    warm(function, jnp.int32(0))
    with murni.config.strict(False):
        assert function(jnp.int32(9)) == 2
    with murni.config.enable_x64():
        assert function(jnp.int32(0)).dtype == np.float64
    with pytest.raises(IndexError):
        function(jnp.int32(9))


def test_changing_numpy_data_afterwards_changes_no_result():
    data = np.ones(2, np.float32)
    result = warm(murni.jit(lambda x: x), data)
    data[:] = 0
    assert result.tolist() == [1, 1]


def test_a_donated_argument_is_gone_and_its_views_are_not():
    function = murni.jit(lambda state, step: {"x": state["x"] + step}, donate_argnames="state")
    state, step = {"x": jnp.arange(4.0) + 1}, jnp.ones(4)
    view, alias = np.asarray(state["x"]), state["x"].reshape(2, 2)
    assert function(state, step)["x"].tolist() == [2, 3, 4, 5]
    assert view.tolist() == alias.ravel().tolist() == [1, 2, 3, 4]
    assert not step.is_deleted()
    with pytest.raises(errors.DonatedArrayError):
        function(state, step)


def test_the_fast_path_refuses_a_deleted_array():
    function, x = murni.jit(lambda x: x + 1), jnp.ones(2) * 2
    warm(function, x)
    x.delete()
    with pytest.raises(errors.DonatedArrayError):
        function(x)


def test_a_jitted_closure_over_a_tracer_is_not_reused():
    box = []
    inner = murni.jit(lambda: box[-1] ** 2)
    slope = murni.grad(lambda x: box.append(x) or inner())
    assert (slope(1.0), slope(3.0)) == (2, 6)


@functools.partial(murni.jit, static_argnames="power")
def raised(x, power):
    """A docstring."""
    return x**power


def test_it_pickles_and_binds_like_a_function():
    assert (raised.__name__, raised.__doc__) == ("raised", "A docstring.")
    assert pickle.loads(pickle.dumps(murni.jit(abs)))(-2.0) == 2

    class Scaler:
        @functools.partial(murni.jit, static_argnums=0)
        def twice(self, x):
            return 2 * x

    assert Scaler().twice(2.0) == 4


@pytest.mark.parametrize(
    ("use", "error"),
    [
        (bool, errors.TracerBoolConversionError),
        (range, errors.TracerIntegerConversionError),
        (np.asarray, errors.TracerArrayConversionError),
        (float, errors.ConcretizationTypeError),
    ],
)
def test_using_a_traced_value_names_the_argument_and_the_line(use, error):
    def model(x, params):
        return use(params["count"] + 1)

    with pytest.raises(error, match=r"(?s)jit\(model\).*params\['count'\].*return use") as caught:
        murni.jit(model)(ONES, {"count": 1, "other": 2})
    assert sum("/murni/" in str(entry.path) for entry in caught.traceback) <= 1


def test_an_escaped_tracer_is_reported():
    box = []
    murni.jit(lambda x: box.append(x + 1))(ONES)
    for use in (jnp.sin, murni.jit(jnp.sin), murni.jit(lambda x: x), murni.vmap(jnp.sin)):
        with pytest.raises(errors.UnexpectedTracerError, match="escaped"):
            use(box[0])


def test_eval_shape_computes_nothing():
    huge = murni.ShapeDtypeStruct((10**6, 10**6), np.float32)
    assert murni.eval_shape(lambda x, name: {name: x @ x}, huge, "y") == {"y": huge}
