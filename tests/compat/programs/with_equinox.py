"""Uses of Equinox, whose results must not depend on what `jax` is."""

import io

import equinox as eqx
import equinox.internal as eqxi
import jax
import jax.numpy as jnp
import numpy as np
import optax
from equinox import nn

KEY = jax.random.key(0)


def _data(*shape):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape), jnp.float32)


def _arrays(tree):
    return eqx.filter(tree, eqx.is_array)


def _with_gradient(layer, *inputs, **options):
    def loss(layer):
        result = layer(*inputs, **options)
        return sum(jnp.sum(jnp.sin(leaf)) for leaf in jax.tree.leaves(result)), result

    return eqx.filter_jit(eqx.filter_grad(loss, has_aux=True))(layer)


def dense_layers():
    layers = [nn.Linear(4, 6, key=KEY), nn.LayerNorm(6), nn.Dropout(0.3), nn.RMSNorm(6), nn.GroupNorm(2, 6)]
    model = nn.Sequential([*layers, nn.Lambda(nn.PReLU()), nn.MLP(6, "scalar", 5, 1, key=KEY)])
    return _with_gradient(model, _data(4), key=KEY)


def image_layers():
    convolutions = [nn.Conv2d(2, 4, 3, padding=1, groups=2, key=KEY), nn.ConvTranspose2d(4, 2, 2, stride=2, key=KEY)]
    model = nn.Sequential([*convolutions, nn.MaxPool2d(2, 2), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(2)])
    return _with_gradient(model, _data(2, 4, 4))


def sequence_layers():
    x, mask = _data(3, 4), np.tri(3, dtype=bool)
    return (
        _with_gradient(nn.MultiheadAttention(2, 4, key=KEY), x, x, x, mask),
        _with_gradient(nn.LSTMCell(4, 4, key=KEY), x[0], (x[1], x[2])),
        nn.GRUCell(4, 4, key=KEY)(x[0], x[1]),
        jax.vmap(nn.Embedding(5, 2, key=KEY))(jnp.arange(3)),
        eqx.filter_jit(nn.RotaryPositionalEmbedding(4))(x),
    )


def stateful_layers():
    norm, state = nn.make_with_state(nn.BatchNorm)(3, "batch", mode="ema")
    y, state = eqx.filter_jit(jax.vmap(norm, (0, None), (0, None), axis_name="batch"))(_data(5, 3), state)
    spectral, other = nn.make_with_state(nn.SpectralNorm)(nn.Linear(3, 2, key=KEY), "weight", key=KEY)
    weighted = nn.WeightNorm(nn.Linear(3, 2, key=KEY))
    return y, nn.inference_mode(norm)(y[0], state)[0], spectral(y[0], other)[0], weighted(y[1])


def training_with_optax():
    model, optimiser, x = nn.MLP(2, 1, 4, 1, key=KEY), optax.adamw(1e-2), _data(8, 2)
    state = optimiser.init(_arrays(model))

    @eqx.filter_jit(donate="all-except-first")
    def step(x, model, state):
        loss, grads = eqx.filter_value_and_grad(lambda model: jnp.mean((jax.vmap(model)(x) - 1) ** 2))(model)
        updates, state = optimiser.update(grads, state, _arrays(model))
        return eqx.apply_updates(model, updates), state, loss

    for _ in range(4):
        model, state, loss = step(x, model, state)
    return _arrays(model), loss


def an_ensemble():
    models = eqx.filter_vmap(lambda key: nn.MLP(2, 2, 3, 1, key=key))(jax.random.split(KEY, 3))
    return eqx.filter_vmap(lambda model, x: model(x), in_axes=(eqx.if_array(0), None))(models, _data(2))


def serialisation():
    model, stream = nn.MLP(2, 2, 3, 1, key=KEY, dtype=jnp.bfloat16), io.BytesIO()
    eqx.tree_serialise_leaves(stream, (model, 7))
    like = eqx.filter_eval_shape(nn.MLP, 2, 2, 3, 1, key=KEY, dtype=jnp.bfloat16)
    stream.seek(0)
    loaded, number = eqx.tree_deserialise_leaves(stream, (like, 0))
    return _arrays(loaded), number, eqx.tree_equal(loaded, model), repr(_arrays(loaded)), len(stream.getvalue())


def other_derivatives():
    @eqx.filter_custom_vjp
    def clipped(x, label):
        return x

    clipped.def_fwd(lambda perturbed, x, label: (x, None))
    clipped.def_bwd(lambda saved, g, perturbed, x, label: g.clip(-1, 1))
    x = _data(3)

    def converted(y):
        return eqx.filter_closure_convert(lambda a: a * y, x)(x).sum()

    return (
        jax.grad(lambda x: (3 * x * clipped(x, "label")).sum())(x),
        eqx.filter_jvp(lambda a, n: (a**n, n), (x, 2), (x, None)),
        eqx.filter_hessian(eqx.filter_checkpoint(lambda a: jnp.sin(a).prod()))(x),
        jax.grad(converted)(x),
    )


def run_time_errors():
    checked = eqx.filter_jit(jax.vmap(lambda x: eqx.error_if(x, x < 0, "it is negative")))
    try:
        checked(jnp.array([1.0, -1.0]))
    except eqx.EquinoxRuntimeError as error:
        return checked(jnp.ones(2)), "it is negative" in str(error)


def checkpointed_while_loop():
    def root(a):
        def step(x):
            return (x + a / x) / 2

        return eqxi.while_loop(lambda x: jnp.abs(x * x - a) > 1e-4, step, a, max_steps=16, kind="checkpointed")

    return jax.jit(jax.vmap(jax.value_and_grad(root)))(jnp.array([9.0, 2.0]))


def ahead_of_time():
    layer = nn.Linear(2, 2, key=KEY)
    return eqx.filter_jit(lambda f, x: f(x)).lower(layer, _data(2)).compile()(layer, _data(2))


def finalising_replaces_custom_primitives():
    def f(x):
        return jax.nn.relu(x) * eqxi.unvmap_any(x[0] > 0)

    names = [eqn.primitive.name for eqn in eqxi.finalise_make_jaxpr(f)(_data(3)).eqns]
    return eqxi.finalise_fn(f)(_data(3)), "unvmap_any" in names, "custom_jvp_call" in names


def a_function_that_is_not_inlined():
    return jax.jit(jax.vmap(jax.grad(lambda x: eqxi.noinline(jnp.sin)(x))))(_data(3))


def pooling_integers_and_reading_through_vmap():
    return nn.MaxPool1d(2, 2)(jnp.arange(4)[None] - 9), jax.vmap(nn.Linear(2, 3, key=KEY)).out_features


def numbers_stay_numbers_through_custom_derivatives():
    @eqx.filter_custom_jvp
    def f(x, n):
        return x * n, n

    f.def_jvp(lambda primals, tangents: (f(*primals), (tangents[0] * primals[1], None)))
    g = jax.custom_vjp(lambda x, n: (jnp.sin(x), n))
    g.defvjp(lambda x, n: (g(x, n), x), lambda x, cotangents: (jnp.cos(x) * cotangents[0], None))
    return [isinstance(y, int) for y in (*f(2, 3), *g(1.0, 3))], g(1.0, n=3)[0]


def a_pmap_compiled_ahead():
    return eqx.filter_pmap(lambda x: x + 1).lower(_data(1, 2)).compile()(_data(1, 2))
