"""Sharding, `shard_map` and `pmap` on eight devices."""

import functools
import os

os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=8"

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESH = Mesh(np.array(jax.devices()).reshape(4, 2), ("i", "j"))
X, W = (np.random.default_rng(n).standard_normal(shape, np.float32) for n, shape in enumerate([(16, 8), (8, 4)]))


def _mapped(function, in_specs, out_specs, **options):
    return jax.jit(jax.shard_map(function, mesh=MESH, in_specs=in_specs, out_specs=out_specs, **options))


def placement():
    x = jax.device_put(X, NamedSharding(MESH, P(("j", "i"))))
    y = jax.jit(jnp.sin, in_shardings=x.sharding, out_shardings=NamedSharding(MESH, P("j", "i")))(x)
    made = jax.make_array_from_callback(X.shape, y.sharding, lambda index: X[index])
    parts = [jax.device_put(X[index], device) for device, index in y.sharding.devices_indices_map(X.shape).items()]
    joined = jax.make_array_from_single_device_arrays(X.shape, y.sharding, parts)
    shards = [(s.device.id, s.replica_id, s.data) for z in (x, y, x.sum(1), made) for s in z.addressable_shards]
    return (
        shards,
        joined,
        y.sharding.spec == P("j", "i"),
        jnp.zeros_like(y).sharding == y.sharding,
        x.is_fully_replicated,
    )


def random_bits():
    draw = jax.jit(lambda key: jax.random.normal(key, (16, 8)), out_shardings=NamedSharding(MESH, P("i", "j")))
    return draw(jax.random.key(3))


def constant_keys_as_results():
    def make():
        key = jax.random.key(3)
        return lax.with_sharding_constraint((key, jax.random.split(key)), NamedSharding(MESH, P()))

    return [jax.random.key_data(keys) for keys in jax.jit(make)()]


def collectives():
    ring = [(n, (n + 1) % 4) for n in range(4)]
    cases = [
        (lambda x: lax.psum(x, "i"), P(None, "j")),
        (lambda x: lax.pmean(x, ("i", "j")), P()),
        (lambda x: lax.pmax(x, "j") - lax.pmin(x, "j"), P("i")),
        (lambda x: lax.all_gather(x, "i", tiled=True), P("i", "j")),
        (lambda x: lax.all_gather(x, ("j", "i"), axis=1), P("i", None, "j")),
        (lambda x: lax.psum_scatter(x, "i", tiled=True), P("i", "j")),
        (lambda x: lax.all_to_all(x, "i", 1, 0, tiled=True), P("j", "i")),
        (lambda x: lax.ppermute(x, "i", ring), P("i", "j")),
        (lambda x: lax.ppermute(x, "i", ring[:2]), P("i", "j")),
        (lambda x: x * lax.axis_index("i") + lax.axis_index(("j", "i")) / lax.axis_size("j"), P("i", "j")),
        (lambda x: lax.cond(lax.axis_index("j") == 0, jnp.sin, jnp.cos, x), P("i", "j")),
        (lambda x: lax.scan(lambda c, _: (lax.ppermute(c, "i", ring) + x, c), x, None, 3)[0], P("i", "j")),
    ]
    found = [_mapped(function, P("i", "j"), spec) for function, spec in cases]
    linear = found[:2] + found[3:]
    return [f(X) for f in found], jax.jit(jax.grad(lambda x: sum(jnp.sin(f(x)).sum() for f in linear)))(X)


def gradients_inside():
    def loss(w, x):
        return jnp.tanh(x @ w).mean()

    def gathered(w, x):
        whole = lax.all_gather(w, "i", tiled=True)
        return lax.psum_scatter(jax.grad(loss)(whole, x), "i", tiled=True)

    def second(w, x):
        return jax.grad(lambda w: (jax.grad(lambda w: lax.pmean(loss(w, x), "i"))(w) ** 2).sum())(w)

    return [
        _mapped(jax.grad(lambda w, x: lax.pmean(loss(w, x), "i")), (P(), P("i")), P())(W, X),
        _mapped(jax.grad(loss), (P(), P("i")), P())(W, X),
        _mapped(lambda w, x: lax.pmean(jax.grad(loss)(w, x), "i"), (P(), P("i")), P(), check_vma=False)(W, X),
        _mapped(lambda w, x: jax.grad(loss)(lax.pcast(w, "i", to="varying"), x), (P(), P("i")), P("i"))(W, X),
        _mapped(gathered, (P("i"), P("i")), P("i"))(W, X),
        _mapped(second, (P(), P("i")), P())(W, X),
    ]


def batched_and_partly_manual():
    product = _mapped(lambda x, w: lax.psum(x @ w, "j"), (P("i", "j"), P("j")), P("i"))
    partly = _mapped(lambda x: x - lax.pmean(x, "i"), P("i"), P("i"), axis_names={"i"})
    return jax.vmap(product, (None, 0))(X, np.stack([W, -W])), partly(
        jax.device_put(X, NamedSharding(MESH, P("i", "j")))
    )


def pmap():
    @functools.partial(jax.pmap, axis_name="devices", in_axes=(None, 0, None), static_broadcasted_argnums=2)
    def step(w, x, rate):
        return w - rate * lax.pmean(jax.grad(lambda w: jnp.tanh(x @ w).sum())(w), "devices")

    result = step(W, X.reshape(8, 2, 8), 0.5)
    return result, len(result.sharding.device_set), jax.pmap(jnp.sin)(X[:3])
