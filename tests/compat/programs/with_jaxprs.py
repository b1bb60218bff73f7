"""Programs that read jaxprs, or build on JAX's tracing machinery."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend import linear_util as lu
from jax.interpreters import partial_eval as pe

X = np.float32([[0.5, -1.0, 2.0], [0.25, 1.5, -3.0]])


def _interpret(closed, *args, rules=None):
    values = dict(zip([*closed.jaxpr.constvars, *closed.jaxpr.invars], [*closed.consts, *args]))

    def read(x):
        return x.val if isinstance(x, core.Literal) else values[x]

    for eqn in closed.eqns:
        bind = (rules or {}).get(eqn.primitive, eqn.primitive.bind)
        result = bind(*map(read, eqn.invars), **eqn.primitive.get_bind_params(eqn.params))
        values.update(zip(eqn.outvars, result if eqn.primitive.multiple_results else [result]))
    return [*map(read, closed.jaxpr.outvars)]


def _everything(x):
    product = jnp.einsum("ij,kj->ki", x, jnp.tanh(x[:1]) ** 3)
    moved = lax.pad(x[::-1, 1:], 1.0, [(1, 0, 1), (0, 1, 0)]).T.reshape(-1)
    chosen = jnp.where(x[0] > 0, x, 2.0).astype(jnp.int32) + lax.iota(jnp.int32, 3)
    window = lax.dynamic_update_slice(x, lax.dynamic_slice(x, (1, chosen[0, 0]), (1, 2)), (0, 1))
    loop = lax.while_loop(lambda y: y.sum() < 9 * x[0, 2], lambda y: y + x[0, 0], x)
    scanned = lax.scan(lambda total, row: (total + row * x[0], total), x[1], x, reverse=True)
    branch = lax.cond(x[0, 0] > 0, jnp.sin, jnp.cos, x)
    calls = jax.checkpoint(jnp.exp)(jax.jit(jax.nn.relu)(x)), x[:, chosen[0]], jnp.sort(x), jnp.round(x)
    noise = jax.random.normal(jax.random.split(jax.random.fold_in(jax.random.key(0), chosen[0, 0]))[1], (20,))
    return noise, product, moved, chosen, window, loop, scanned, branch, calls, x.max(0), lax.cumsum(x, 1, reverse=True)


def binding_each_equation_computes_the_function():
    closed = jax.make_jaxpr(_everything)(X)
    return _interpret(closed, X), jax.grad(lambda x: _interpret(jax.make_jaxpr(jax.nn.relu)(X), x)[0].sum())(0 * X)


def names_and_parameters():
    def f(x):
        x = lax.transpose(lax.integer_pow(lax.exp(x), 3), (1, 0))
        x = lax.dot_general(x, x, (((1,), (1,)), ((), ())))
        return lax.reduce_sum(lax.broadcast_in_dim(lax.rev(x, (1,)), (3, 4, 3), (0, 2)), (1,))

    eqns = jax.make_jaxpr(f)(X).eqns
    keys = "y", "permutation", "dimension_numbers", "dimensions", "broadcast_dimensions", "axes"
    text = " ".join(eqn.primitive.name for eqn in eqns)
    return list(text.encode()), [eqn.params[key] for eqn, key in zip(eqns[1:], keys)], eqns[0].primitive is lax.exp_p


def an_interpreter_replaces_a_primitive():
    closed = jax.make_jaxpr(lambda x: 2 * lax.sin(x) + 1)(X)
    eqns = [eqn.replace(primitive=lax.cos_p) if eqn.primitive is lax.sin_p else eqn for eqn in closed.eqns]
    rebuilt = jax.core.eval_jaxpr(closed.jaxpr.replace(eqns=eqns), closed.consts, X)
    return _interpret(closed, X, rules={lax.mul_p: lambda x, y, **_: x - y}), rebuilt


def a_value_made_under_jit_is_a_constant_of_an_inner_jaxpr():
    def count(x):
        def constants(c, d):
            return jax.make_jaxpr(lambda y: lax.fori_loop(0, 2, lambda i, y: y * jnp.cos(d), jnp.sin(c) * c))(x).consts

        return [constants(*pair) for pair in ((jnp.arange(3.0)[1], jnp.array(2.0)), (x, 2 * x))]

    return jax.jit(count)(1.0)


def named_axes_in_a_jaxpr():
    closed = jax.make_jaxpr(lambda x: lax.psum(x, "i") * lax.axis_index("i"), axis_env=[("i", 2)])(X[0])
    return jax.vmap(core.jaxpr_as_fun(closed), axis_name="i")(X)


def _wrapped(f, *args):
    return lu.wrap_init(f, debug_info=jax.api_util.debug_info("test", f, args, {}))


def partial_evaluation():
    def f(key, pair, noisy):
        return {"known": jnp.sin(pair[0]), "unknown": pair[1] * pair[0] + jax.random.normal(noisy), "key": key[0]}

    def run(key):
        structure = jax.tree.structure((0, (0, 0), 0))
        flat, result = jax.api_util.flatten_fun_nokwargs(_wrapped(f), structure)
        unknown = [pe.PartialVal.unknown(jax.typeof(x)) for x in (X, key)]
        jaxpr, found, consts = pe.trace_to_jaxpr_nounits(flat, [*map(pe.PartialVal.known, (key, X)), *unknown])
        return result().unflatten([x.get_known() for x in found]), jax.core.eval_jaxpr(jaxpr, consts, 2 * X, key)

    return run(jax.random.PRNGKey(1)), jax.jit(run)(jax.random.PRNGKey(1))


def dead_code_and_layers():
    @lu.transformation2
    def doubled(inner, factor, *args):
        return [factor * y for y in inner(*args)]

    avals = [jax.typeof(X)] * 2
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(doubled(_wrapped(lambda x, y: [jnp.sin(x), y + 1], X, X), 2), avals)
    pruned, used = pe.dce_jaxpr(jaxpr, [False, True])
    return used, jax.core.eval_jaxpr(pruned, consts, X)


def trace_state():
    outside, seen = core.get_opaque_trace_state(), []

    def f(x):
        here = core.get_opaque_trace_state()
        seen.extend([here == outside, here == core.get_opaque_trace_state(), jax._src.core.trace_state_clean()])
        return x

    for transform in (lambda f: f, jax.jit, jax.grad):
        transform(f)(1.0)
    return seen


def an_interpreter_as_a_trace():
    seen = []

    class Logging(jax.core.Trace):
        def __init__(self, outer):
            super().__init__()
            self.outer = outer

        def stage_value(self, val):
            return val

        def process_primitive(self, primitive, tracers, params):
            seen.append(primitive in (lax.sin_p, lax.transpose_p))
            return primitive.bind_with_trace(self.outer, tracers, [*map(jax.typeof, tracers)], params)

    x = jnp.asarray(X)
    with core.take_current_trace() as outer, core.set_current_trace(Logging(outer)):
        y = lax.transpose(lax.sin(x), (1, 0))
    return y, seen
