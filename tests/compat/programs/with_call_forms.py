"""Older call forms, further keywords and options, and the example libraries."""

import gzip
import pathlib
import tempfile
import warnings
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.example_libraries import optimizers, stax
from jax.experimental.layout import Format
from jax.test_util import check_grads

X = np.float32([[0.5, -1.0, 2.0], [0.25, 1.5, -3.0]])


def _raises(function, *args, error=Exception):
    try:
        function(*args)
    except error:
        return True
    return False


def older_forms():
    return (
        [lax.cond(flag, 1.0, jnp.sin, 2.0, jnp.cos) for flag in (True, False)],
        lax.scan(lambda total, x: (total + x, total), X[0], X, _split_transpose=True),
        jax.grad(jnp.sin, reduce_axes=())(1.0),
        _raises(lambda: jax.grad(jnp.sin, reduce_axes=("i",))),
        jax.grad(jax.checkpoint(lambda x, n: x**n if n > 1 else x, static_argnums=1))(2.0, 3),
        jax.tree.map(f=abs, tree=[-1]),
        len(jax.local_devices(host_id=0)),
        jax.vmap(lambda x, y: (x * y, y), (0, None), None, sum_match=True)(X, X[0]),
        jnp.asarray(X, copy=False),
        jnp.percentile(X, 30, out_sharding=None),
    )


def einsum_with_another_product():
    def doubled(x, y, *args, **kwargs):
        return 2 * lax.dot_general(x, y, *args, **kwargs)

    return jnp.einsum("ij,kj->ki", X, X[:1], _dot_general=doubled)


def tangents_of_integers():
    zero = np.zeros(2, jax.float0)
    made = jnp.zeros(3, jax.float0), jnp.zeros_like(zero), jnp.asarray(zero), lax.full((2,), 0, jax.float0)
    return [(x.shape, x.dtype == jax.float0) for x in made], jnp.result_type(zero) == jax.float0


def the_dtype_of_a_key():
    key = jax.random.key(0)
    names = f"{key.dtype} {key.dtype.name} {key.dtype.type.__name__}"
    keys = jnp.where(jnp.array([True, False]), jax.random.split(key), jnp.zeros_like(key, shape=2))
    return list(names.encode()), jax.eval_shape(lambda: key).dtype == key.dtype, jax.random.key_data(keys)


def attributes_survive_transformations():
    def f(x):
        return x

    f.label = 7
    return [transform(f).label for transform in (jax.jit, jax.vmap, jax.grad, jax.checkpoint, jax.custom_jvp)]


def strict_promotion():
    x, n, add = jnp.ones(2), jnp.arange(2), jax.jit(lambda x, y: x + y)
    add(x, n)
    calls = (
        *(lambda: x + n, lambda: n * 0.5, lambda: x * 2, lambda: x**2, lambda: x < n, lambda: x + (x > 0)),
        *(lambda: add(x, n), lambda: jnp.where(n > 0, x, 0), lambda: jnp.where(n > 0, x, n), lambda: x @ n),
        *(lambda: jnp.stack([x, n]), lambda: jnp.result_type(x, jnp.float16), lambda: jnp.linspace(0, 1, 3).mean()),
    )
    with jax.numpy_dtype_promotion("strict"):
        refused = [_raises(call, error=jax.dtypes.TypePromotionError) for call in calls]
        with jax.numpy_dtype_promotion("standard"):
            inside = x + n
    return refused, inside, add(x, n), jnp.add.reduce(x)


def rank_promotion():
    x = jnp.asarray(X)
    calls = lambda: x + x[0], lambda: x + x[:1], lambda: x * 2, lambda: jnp.maximum(x[0], x), lambda: jax.nn.softmax(x)
    with jax.numpy_rank_promotion("raise"):
        refused = [_raises(call, error=ValueError) for call in calls]
    with jax.numpy_rank_promotion("warn"), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return refused, x - x[0], len(caught)


def options_from_the_command_line():
    with mock.patch("sys.argv", ["program", "--jax_numpy_rank_promotion=warn"]):
        jax.config.parse_flags_with_absl()
    found = jax.config.jax_numpy_rank_promotion
    jax.config.update("jax_numpy_rank_promotion", "allow")
    return found == "warn"


def explicit_64_bit_types():
    jax.config.update("jax_explicit_x64_dtypes", "allow")
    found = jnp.ones(2, jnp.float64), jnp.ones(2), jax.config.jax_explicit_x64_dtypes.name == "ALLOW"
    jax.config.update("jax_explicit_x64_dtypes", "warn")
    return found


def a_library_learns_of_compilation():
    from jax._src import compiler

    seen, own = [], compiler.backend_compile_and_load

    def watching(backend, *args, **kwargs):
        seen.append(backend.platform)
        return own(backend, *args, **kwargs)

    with mock.patch.object(compiler, "backend_compile_and_load", watching):
        return jax.jit(lambda x: x + 17)(X), seen == ["cpu"]


def an_abstract_mesh_stands_for_the_current_one():
    with jax.set_mesh(jax.make_mesh((1,), ("a",), (jax.sharding.AxisType.Auto,))):
        sharding = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P("a"))
        return jax.jit(lambda x: lax.with_sharding_constraint(x, sharding))(X)


def an_abstract_mesh_for_a_block():
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((2,), ("a",))):
        return jax.sharding.get_abstract_mesh().axis_sizes, jax.distributed.is_initialized()


def checking_gradients():
    check_grads(jnp.sin, (1.0,), 1, ["lin"], atol={np.float32: 1e-2}, rtol={np.float32: 1e-2})
    wrong = jax.custom_jvp(jnp.sin)
    wrong.defjvps(lambda tangent, *_: tangent)
    return _raises(check_grads, wrong, (1.0,), 1, ["lin"], error=AssertionError)


def layouts_and_memories():
    x = jnp.asarray(X)
    device, moved = x.device, jax.device_put(X, Format(x.format.layout, x.sharding))
    whole = jax.make_array_from_single_device_arrays(x.shape, x.sharding, [x], dtype=x.dtype)
    return (
        jax.jit(lambda y: lax.with_sharding_constraint(y, x.format))(moved),
        whole,
        x.format.layout.major_to_minor,
        device.default_memory().kind == x.sharding.memory_kind,
    )


def events_reach_listeners():
    seen = []
    jax.monitoring.register_scalar_listener(lambda event, value, **_: seen.append(value) if event == "/a" else None)
    jax.monitoring.record_scalar("/a", 3)
    return seen


def a_profile_holds_the_annotations():
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder), jax.profiler.TraceAnnotation("my block"):
            jax.jit(lambda x: x + 1)(X)
        return [b"my block" in gzip.decompress(p.read_bytes()) for p in pathlib.Path(folder).rglob("*.trace.json.gz")]


def example_optimizers():
    rates = (
        optimizers.exponential_decay(0.1, 2, 0.5),
        optimizers.inverse_time_decay(0.1, 2, 0.5, staircase=True),
        optimizers.polynomial_decay(0.1, 2, 0.01, 2.0),
        optimizers.piecewise_constant([1], [0.1, 0.01]),
    )
    makers = [
        getattr(optimizers, name) for name in ["sgd", "adagrad", "rmsprop", "rmsprop_momentum", "adam", "adamax", "sm3"]
    ]
    made = [make(rate) for make, rate in zip(makers, 2 * rates)]
    results = []
    for init, update, params in [*made, optimizers.momentum(0.1, 0.9), optimizers.nesterov(0.1, 0.9)]:
        state = init({"w": jnp.asarray(X), "b": jnp.float32(1)})
        for step in range(3):
            state = update(step, optimizers.clip_grads(jax.tree.map(jnp.sin, params(state)), 1.0), state)
        results.append(params(optimizers.pack_optimizer_state(optimizers.unpack_optimizer_state(state))))
    return results


def example_layers():
    branches = stax.parallel(stax.MaxPool((2, 2)), stax.AvgPool((2, 2)))
    init, apply = stax.serial(
        *(stax.Conv(3, (2, 2), padding="SAME"), stax.BatchNorm(), stax.Relu, stax.FanOut(2), branches),
        *(stax.FanInConcat(), stax.ConvTranspose(2, (2, 2)), stax.Flatten, stax.Dropout(0.8), stax.Dense(2)),
    )
    key = jax.random.PRNGKey(0)
    shape, params = init(key, (2, 2, 3, 1))
    return shape, params, apply(params, np.stack([X, -X])[..., None], rng=key)
