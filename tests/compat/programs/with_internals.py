"""Uses of JAX beyond its array functions, whose results must not depend on what `jax` is."""

import logging.handlers

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.ode import odeint
from jax.extend.core import Literal, Primitive
from jax.interpreters import ad, batching, mlir
from jax.scipy.stats import norm
from jax.test_util import check_grads

X = np.float32([0.5, -1.0, 2.0])


def _error(function, *args):
    try:
        function(*args)
    except Exception as error:
        return type(error).__name__


def rules_from_helpers():
    grow, flip = Primitive("grow"), Primitive("flip")
    for primitive, function in ((grow, lambda x, y: jnp.exp(x) * y), (flip, lambda x: x[::-1])):
        primitive.def_impl(function)
        primitive.def_abstract_eval(lambda x, *_: x)
    ad.defjvp2(grow, lambda tangent, result, x, y: tangent * result, None)
    ad.deflinear(flip, lambda cotangent: [flip.bind(cotangent)])
    batching.defbroadcasting(grow)
    gradient = jax.grad(lambda x: (flip.bind(grow.bind(x, X)) * X).sum())(X)
    return gradient, jax.vmap(grow.bind, (None, 1))(X, np.stack([X, -X], 1)), batching.bdim_at_front(X, None, 2)


def a_primitive_with_tables():
    scale = Primitive("scale")
    scale.def_impl(lambda x, by: np.float32(by) * np.asarray(x))
    scale.def_abstract_eval(lambda x, by: jax.core.ShapedArray(x.shape, x.dtype))
    mlir.register_lowering(scale, mlir.lower_fun(lambda x, by: by * x, multiple_results=False))
    without_rule = _error(jax.grad(lambda x: scale.bind(x, by=3)), 1.0)
    ad.deflinear2(scale, lambda cotangent, x, by: [scale.bind(cotangent, by=by)])
    batching.primitive_batchers[scale] = lambda xs, axes, by: (scale.bind(jnp.moveaxis(xs[0], axes[0], -1), by=by), 1)

    def f(x):
        return jnp.sin(scale.bind(x, by=3)).sum()

    return without_rule, f(X), jax.jit(jax.vmap(jax.value_and_grad(f)))(np.stack([X, -2 * X]))


def an_interpreter_of_jaxprs():
    closed = jax.make_jaxpr(lambda x: jnp.exp(x) * 2 + 1)(X)
    values = dict(zip(closed.jaxpr.constvars + closed.jaxpr.invars, [*closed.consts, jnp.asarray(X)]))
    for eqn in closed.eqns:
        operands = [atom.val if isinstance(atom, Literal) else values[atom] for atom in eqn.invars]
        values[eqn.outvars[0]] = eqn.primitive.bind(*operands, **eqn.params)
    return values[closed.jaxpr.outvars[0]], jax.core.eval_jaxpr(closed.jaxpr, closed.consts, X), repr(closed.out_avals)


def ahead_of_time():
    f = jax.jit(lambda x, n, shift: {"y": x**n + shift}, static_argnums=1, donate_argnames="shift")
    compiled, shift = f.lower(jax.ShapeDtypeStruct((3,), "f4"), 2, shift=X).compile(), jnp.ones(3)
    wrong = _error(lambda: compiled(X[:2], shift=shift))
    return compiled(X, shift=shift), shift.is_deleted(), wrong, f.eval_shape(X, 2, X)["y"].shape


def sixty_four_bits():
    def names():
        return [x.dtype.name for x in (jnp.ones(1), jnp.arange(2), jnp.asarray(np.ones(1)), jnp.ones(1, "f8"))]

    with jax.enable_x64(True):
        inside = names(), jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    updated = names()
    jax.config.update("jax_enable_x64", False)
    return inside, updated, names(), jax.config.read("jax_enable_x64")


def indices_out_of_range():
    x = jnp.asarray(X)
    return x[7], x.at[7].set(0), jnp.take(x, jnp.array([1, 9])), jnp.unravel_index(9, (2, 3))


def compile_time_values():
    @jax.jit
    @jax.named_scope("scope")
    def f(x):
        with jax.ensure_compile_time_eval():
            count, y = int(jnp.arange(100).sum()) % 4, x * 2
        return y[:count]

    return f(X)


def converted_closures():
    def f(a):
        converted, hoisted = jax.closure_convert(lambda x: a * x, X)
        return converted(X, *hoisted).sum() * len(hoisted)

    scaled = jax.custom_gradient(lambda x: (x * x, lambda g: 7 * g * x))
    both = jax.custom_gradient(lambda x, y: (x * y, lambda g: (g * x, g * y)))
    return jax.grad(f)(2.0), jax.jit(jax.vmap(jax.grad(scaled)))(X), jax.grad(both, (0, 1))(2.0, 3.0)


def checkpoint_policies():
    def f(x):
        return jnp.sin(checkpoint_name(jnp.exp(jnp.outer(x, x) @ x / 9), "kept")).sum()

    rules = jax.checkpoint_policies
    policy = rules.save_from_both_policies(rules.save_only_these_names("kept"), rules.dots_with_no_batch_dims_saveable)
    return jax.jit(jax.grad(jax.checkpoint(f, policy=policy)))(X)


def one_device():
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    sharding = jax.NamedSharding(mesh, jax.P("data"))
    x = jax.device_put(X, sharding)
    doubled = jax.jit(lambda x: jax.lax.with_sharding_constraint(2 * x, sharding), in_shardings=sharding)(x)
    summed = jax.pmap(lambda x, n: jax.lax.psum(x, "i") ** n, "i", static_broadcasted_argnums=1)(X[None], 2)
    drawn = jax.random.normal(jax.random.key(0), (3,), out_sharding=jax.typeof(X).sharding)
    return doubled, summed, drawn, jax.device_count(), jax.default_backend(), x.sharding.is_fully_replicated


def logged_compilations():
    handler, f, counts = logging.handlers.BufferingHandler(1000), jax.jit(lambda x: x * 5), []
    logging.getLogger("jax").addHandler(handler)
    for clear in (False, False, True):
        handler.flush()
        if clear:
            jax.clear_caches()
        with jax.log_compiles():
            f(X)
        counts.append(bool(handler.buffer))
    return counts


def submodules():
    check_grads(jnp.tanh, (X,), order=2)
    decay = odeint(lambda y, t: -y, jnp.ones(1), jnp.array([0.0, 1.0]))
    weights = jax.nn.initializers.lecun_normal()(jax.random.PRNGKey(1), (2, 2))
    typed = isinstance(decay, jax.typing.ArrayLike), isinstance(decay, jax.Array), isinstance(decay, jax.core.Tracer)
    return decay, weights, typed, norm.logpdf(X), jax.scipy.special.gammaln(X + 2), jax.dlpack.from_dlpack(X)


def what_scripts_print_and_ask_about_their_machine():
    from jax.experimental import mesh_utils
    from jax.extend.backend import get_backend

    x = jnp.asarray(X) / 8
    with jax.profiler.StepTraceAnnotation("step", step_num=1):
        text = f"{x} {x[0] + 0.1} {x[1]:.2f} {x.argmax()} {x.device} {get_backend().platform}"
    return text, mesh_utils.create_device_mesh((1, 1)).shape, x.addressable_shards[0].data


def a_jacobian_with_an_integer_input():
    return jax.jacrev(lambda x, n: x[:2] * n["a"].sum(), (0, 1), allow_int=True)(X, {"a": jnp.arange(4)})
