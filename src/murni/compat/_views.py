"""The table of views: how each of Murni's operations reads as JAX's primitives, and what binding those does.

An operation that is not in the table keeps its own parameters, under the name `murni_<primitive>`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from murni import lax
from murni.compat._linear_util import wrap_init
from murni.compat._primitives import Primitive
from murni.core import dtypes, settings
from murni.core import primitive as native
from murni.core.array import Array, as_array, type_of
from murni.core.graph import Atom, Graph, Op, Var
from murni.core.lists import cut
from murni.core.primitive import Rule, registry
from murni.core.source import at, user_source
from murni.core.staging import innermost_staging, stage
from murni.core.tracing import Params
from murni.primitives.control import custom_p
from murni.primitives.elementwise import bitcast_p, convert
from murni.primitives.sizes import length_p
from murni.transforms.control.checkpoint import checkpoint
from murni.transforms.lengths import replayed


class Builtin(Primitive):
    """One of JAX's own primitives. It never enters a graph: binding it computes with Murni's."""

    def __init__(self, name: str, function: Rule, multiple_results: bool = False) -> None:
        super().__init__(name)
        self.impl = self.function = function
        self.multiple_results = multiple_results

    def bind(self, *args: Any, **params: Any) -> Any:
        with settings.using(explicit_64=True):  # Murni's own graphs use 64-bit types, as for random bits.
            return self.function(*args, **params)


class Step(NamedTuple):
    """An equation, in which a Graph stands for each jaxpr."""

    primitive: Primitive
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    params: Params


PRIMITIVES: dict[str, Builtin] = {}  # By their names in `jax.lax`.
_VIEWS: dict[str, Callable[..., list[Step]]] = {}  # By the name of Murni's primitive: (op, **its params) -> steps.


def _define(name: str, function: Rule, multiple_results: bool = False) -> Builtin:
    return PRIMITIVES.setdefault(f"{name}_p", Builtin(name, function, multiple_results))


def _step(name: str, op: Op, inputs: Sequence[Atom] | None = None, /, **params: Any) -> list[Step]:
    return [Step(PRIMITIVES[f"{name}_p"], op.inputs if inputs is None else inputs, op.outputs, params)]


def _renamed(ours: str, theirs: str, function: Rule, fixed: Params | None = None, **names: str) -> None:
    """A primitive that differs only in names. `function` takes the operands, and then the parameters in `names`."""

    def bind(*args: Any, **params: Any) -> Any:
        return function(*args, *(params[name] for name in names.values()))

    _define(theirs, bind)
    _VIEWS[ours] = lambda op, **own: _step(theirs, op, **{names[key]: own[key] for key in names}, **fixed or {})


def _elementwise(name: str, *operands: Any) -> Array:
    return registry[name](*operands)  # type: ignore[operator]


def _bitcast(x: Any, dtype: Any) -> Array:
    """Murni's also wraps and unwraps random keys."""
    x, dtype = as_array(x), np.dtype(dtype)
    return bitcast_p.bind(x, dtype=dtype) if dtypes.key in (x.dtype, dtype) else lax.bitcast_convert_type(x, dtype)


_SAME = """
    abs acos acosh add and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clz complex cos cosh digamma div
    eq erf erf_inv erfc exp expm1 floor igamma igammac imag le lgamma log log1p logistic lt max min mul ne neg not or
    polygamma population_count pow real rem rsqrt shift_left shift_right_arithmetic shift_right_logical sign sin sinh
    sqrt stop_gradient sub tan tanh xor zeta
"""
for _name in _SAME.split():
    _renamed(_name, _name, functools.partial(_elementwise, _name))
# Murni composes these, so they can be bound, but a jaxpr shows their parts.
for _name in ("clamp", "conj", "exp2", "ge", "gt", "is_finite", "nextafter", "square"):
    _renamed(f"composed {_name}", _name, getattr(lax, _name))

_UNSHARDED = {"sharding": None}
_renamed("betainc", "regularized_incomplete_beta", lax.betainc)
_renamed("bitcast", "bitcast_convert_type", _bitcast, dtype="new_dtype")
_renamed("broadcast", "broadcast_in_dim", lax.broadcast_in_dim, _UNSHARDED, shape="shape", axes="broadcast_dimensions")
_renamed("concatenate", "concatenate", lambda *xs: lax.concatenate(xs[:-1], xs[-1]), axis="dimension")
_renamed(
    "convert",
    "convert_element_type",
    lambda x, dtype, weak: convert(as_array(x), dtype, weak),
    _UNSHARDED,
    dtype="new_dtype",
    weak="weak_type",
)
_renamed("dynamic_slice", "dynamic_slice", lambda x, *xs: lax.dynamic_slice(x, xs[:-1], xs[-1]), sizes="slice_sizes")
_renamed("dynamic_update_slice", "dynamic_update_slice", lambda x, y, *starts: lax.dynamic_update_slice(x, y, starts))
_renamed("integer_pow", "integer_pow", lax.integer_pow, exponent="y")
_renamed("pad", "pad", lax.pad, padding="padding_config")
_renamed("reverse", "rev", lax.rev, axes="dimensions")
_renamed("slice", "slice", lax.slice, starts="start_indices", limits="limit_indices", strides="strides")
_renamed("transpose", "transpose", lax.transpose, order="permutation")

_define("reshape", lambda x, *, new_sizes, dimensions=None, **_: lax.reshape(x, new_sizes, dimensions))
_VIEWS["reshape"] = lambda op, shape: _step("reshape", op, new_sizes=shape, dimensions=None, sharding=None)

_define("squeeze", lambda x, *, dimensions: lax.squeeze(x, dimensions))

_define("iota", lambda *, dtype, shape, dimension, **_: lax.broadcasted_iota(dtype, shape, dimension))
_VIEWS["iota"] = lambda op, dtype, size: _step("iota", op, dtype=dtype, shape=(size,), dimension=0, sharding=None)


def _size(op: Op, size: Any, dtype: Any, weak: bool) -> list[Step]:
    number = Var(type_of(size))
    conversion = _step("convert_element_type", op, [number], new_dtype=dtype, weak_type=weak, sharding=None)
    return [Step(_DIM_AS_VALUE, [], [number], {"dim": size}), *conversion]


_DIM_AS_VALUE = Builtin("dim_as_value", lambda *, dim: as_array(dim))
_VIEWS["size"] = _size

_define("round", lambda x, *, rounding_method: lax.round(x, rounding_method))
_VIEWS["round"] = lambda op: _step("round", op, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN)


def _select_n(which: Any, *cases: Any) -> Array:
    shape = lax.broadcast_shapes(*(as_array(x).shape for x in (which, *cases)))
    return lax.select_n(*(lax.broadcast_like(x, lax.full(shape, 0)) for x in (which, *cases)))


_define("select_n", _select_n)
_VIEWS["select"] = lambda op, **_: _step("select_n", op, [op.inputs[0], op.inputs[2], op.inputs[1]])

for _name in ("sum", "prod", "max", "min", "and", "or", "xor"):
    _renamed(f"reduce {_name}", f"reduce_{_name}", getattr(lax, f"reduce_{_name}"), axes="axes")
for _name in ("sum", "prod", "max", "min"):
    _renamed(f"cumulative {_name}", f"cum{_name}", getattr(lax, f"cum{_name}"), axis="axis", reverse="reverse")


def _dot(op: Op, labels: Any) -> list[Step]:
    left, right, result = labels
    batch, summed = [a for a in result if a in left and a in right], [a for a in left if a not in result]
    order = batch + [a for a in left if a not in right] + [a for a in right if a not in left]
    numbers = tuple((tuple(map(left.index, group)), tuple(map(right.index, group))) for group in (summed, batch))
    type = op.output.type
    [product] = _step(
        "dot_general",
        op,
        dimension_numbers=numbers,
        precision=None,
        preferred_element_type=type.dtype,
        out_sharding=None,
    )
    if order == list(result):
        return [product]
    between = Var(type.with_shape(type.shape[result.index(a)] for a in order))
    turn = _step("transpose", op, [between], permutation=tuple(map(order.index, result)))
    return [product._replace(outputs=[between]), *turn]


_define("dot_general", lax.dot_general)
_VIEWS["dot"] = _dot


def evaluated(graph: Graph, values: Sequence[Any]) -> list[Array]:
    """Lengths that depend on data are new ones each time."""
    arrays = [*map(as_array, values)]
    return replayed(graph, {}, arrays) if native.Effect.LENGTH in graph.effects else graph(*arrays)


def _length(count: Any, *, size: Any) -> list[Array]:
    """The other equations have the size itself in their parameters, so it can have only one value."""
    trace = innermost_staging()
    if trace is None or any(op.primitive is length_p and op.params["size"] is size for op in trace.ops):
        raise NotImplementedError(
            f"The length {size} depends on data, so the equations of its jaxpr can be bound only inside jit, and only "
            f"once there. Use eval_jaxpr, or fix the length with size=.{at(user_source())}"
        )
    return length_p.bind(as_array(count), size=size)


_LENGTH = Builtin("murni_length", _length, True)
_VIEWS["length"] = lambda op, size: [Step(_LENGTH, op.inputs, [], op.params)]


def _function(jaxpr: Any) -> Callable[..., list[Array]]:
    """What a Jaxpr or a ClosedJaxpr computes."""
    graph, consts = getattr(jaxpr, "jaxpr", jaxpr).graph, getattr(jaxpr, "consts", ())
    return lambda *args: evaluated(graph, [*consts, *args])


def _scan(*args: Any, jaxpr: Any, length: int, reverse: bool, num_consts: int, num_carry: int, **_: Any) -> list[Any]:
    fixed, state, xs = cut(args, num_consts, num_carry)

    def step(carry: Any, x: Any) -> Any:
        return cut(_function(jaxpr)(*fixed, *carry, *x), num_carry)

    state, ys = lax.scan(step, state, xs, length, reverse)
    return [*state, *ys]


def _while(*args: Any, cond_jaxpr: Any, body_jaxpr: Any, cond_nconsts: int, body_nconsts: int) -> list[Any]:
    tested, fixed, state = cut(args, cond_nconsts, body_nconsts)
    test, body = _function(cond_jaxpr), _function(body_jaxpr)
    return lax.while_loop(lambda c: test(*tested, *c)[0], lambda c: body(*fixed, *c), state)


def _custom(*args: Any, call_jaxpr: Any, rule: Rule, **_: Any) -> list[Array]:
    return custom_p.bind(*map(as_array, args), body=call_jaxpr.jaxpr.graph, rule=rule)


_define("jit", lambda *args, jaxpr, **_: _function(jaxpr)(*args), True)
_VIEWS["call"] = lambda op, body, name: _step("jit", op, jaxpr=body, name=name, inline=False)

for _name in ("call", "closed_call"):
    _define(_name, lambda *args, call_jaxpr, **_: _function(call_jaxpr)(*args), True).call_primitive = True

_define("remat", lambda *args, jaxpr, policy, **_: checkpoint(_function(jaxpr), policy=policy)(*args), True)
PRIMITIVES["remat_p"].name = "remat2"
_VIEWS["checkpoint"] = lambda op, body, policy, recomputing: _step(
    "remat", op, jaxpr=body, prevent_cse=True, differentiated=recomputing, policy=policy
)

_define("cond", lambda index, *args, branches, **_: lax.switch(index, [*map(_function, branches)], *args), True)
_VIEWS["cond"] = lambda op, branches: _step("cond", op, branches=branches)

_define("scan", _scan, True)
_VIEWS["scan"] = lambda op, body, length, reverse, constants, carries, **_: _step(
    "scan", op, jaxpr=body, length=length, reverse=reverse, num_consts=constants, num_carry=carries, unroll=1
)

_define("while", _while, True)
_VIEWS["while"] = lambda op, test, body, constants: _step(
    "while",
    op,
    [*op.inputs[:constants], *op.inputs],
    cond_jaxpr=test,
    cond_nconsts=constants,
    body_jaxpr=body,
    body_nconsts=constants,
)

# Murni has one operation for both kinds of custom derivative.
_define("custom_jvp_call", _custom, True).get_bind_params = (  # type: ignore[method-assign]
    lambda params: params | {"subfuns": (wrap_init(_function(params["call_jaxpr"])),)}
)
_VIEWS["custom"] = lambda op, body, rule: _step("custom_jvp_call", op, call_jaxpr=body, rule=rule, num_consts=0)

_VIEWS["foreign"] = lambda op, use: [Step(use.primitive, op.inputs, op.outputs, use.params)]


def _graphs(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_graphs, value))
    is_jaxpr = isinstance(getattr(getattr(value, "jaxpr", None), "graph", None), Graph)
    return stage(_function(value), [var.type for var in value.jaxpr.invars])[0] if is_jaxpr else value


@functools.cache
def _own(primitive: native.Primitive) -> Builtin:
    def bind(*args: Any, **params: Any) -> Any:
        return primitive.bind(*map(as_array, args), **{name: _graphs(value) for name, value in params.items()})

    return Builtin(f"murni_{primitive.name}", bind, primitive.multiple)


def steps(op: Op) -> list[Step]:
    """The operation as JAX would write it."""
    name, params = op.primitive.name, op.params
    if view := _VIEWS.get(f"{name} {params['kind']}" if name in ("reduce", "cumulative") else name):
        return view(op, **params)
    return [Step(_own(op.primitive), op.inputs, op.outputs, params)]
