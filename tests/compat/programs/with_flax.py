"""Short jobs in flax, whose results must not depend on what `jax` is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

X = np.random.default_rng(0).normal(size=(4, 5, 3)).astype("float32")
KEY = jax.random.key(0)


class _Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        x = linen.BatchNorm(use_running_average=False)(linen.Conv(4, (2,), use_bias=False)(x))
        return linen.Dense(1)(linen.RNN(linen.GRUCell(4))(linen.Dropout(0.2, deterministic=False)(x)))


def a_linen_gradient():
    variables = jax.jit(_Net().init)(KEY, X)

    def loss(params):
        y, state = _Net().apply(variables | {"params": params}, X, rngs={"dropout": KEY}, mutable="batch_stats")
        return jnp.mean((y - 1) ** 2), state

    return jax.jit(jax.value_and_grad(loss, has_aux=True))(variables["params"])


def an_fp8_layer_updates_its_scales():
    layer = linen.Dense(2, dot_general_cls=linen.Fp8DirectDotGeneralOp)
    return jax.jit(jax.grad(lambda variables: layer.apply(variables, X).sum()))(jax.jit(layer.init)(KEY, X))


def lazy_initialisation():
    return linen.Dense(2).lazy_init(KEY, jax.ShapeDtypeStruct((1, 3), jnp.float32))


def nnx_training():
    model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        value, grads = nnx.value_and_grad(lambda model: jnp.mean(model(X) ** 2))(model)
        optimizer.update(model, grads)
        return value

    return [step(model, optimizer) for _ in range(3)], nnx.state(model)


def jitted_siblings_share_a_trace():
    traces = 0

    @linen.jit
    class Counter(linen.Module):
        @linen.compact
        def __call__(self, x):
            nonlocal traces
            traces += 1
            return x + self.variable("counts", "count", lambda: 1).value

    class Parent(linen.Module):
        @linen.compact
        def __call__(self, x):
            return Counter()(Counter()(Counter()(x)))

    return Parent().init_with_output({}, X)[0], traces


def nnx_variables_belong_to_the_trace_that_gets_them():
    @jax.custom_vjp
    def same(variable):
        return variable

    def doubled(_, cotangent):
        cotangent[...] *= 2
        return (cotangent,)

    same.defvjp(lambda variable: (variable, None), doubled)
    gradient, aux = jax.grad(lambda v: (same(v)[...] ** 2, v), has_aux=True)(nnx.Param(jnp.array(3.0)))
    aux[...] += 1
    return gradient, aux
