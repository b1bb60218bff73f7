"""What the libraries' own test suites rely on."""

import collections
import inspect

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax._src.tree_util import prefix_errors

X = np.float32([[0.5, -1.0, 2.0], [0.25, 1.5, -3.0]])


def the_older_random_bits():
    def draws(key):
        return random.split(key, (3, 1)), random.bits(key, (5,)), random.uniform(key), random.randint(key, (3,), 0, 99)

    key, jitted = random.PRNGKey(7), jax.jit(draws)
    before = jitted(key)
    with jax.threefry_partitionable(False):
        narrow = [random.bits(key, (n,), dtype) for n, dtype in [(9, "uint8"), (3, "uint16"), (0, "uint32")]]
        rejected = random.gamma(key, jnp.linspace(0.5, 2, 40)), random.poisson(key, 30.0, (20,))
        with jax.enable_x64():
            wide = random.bits(key, (3,), "uint64")
        return before, jitted(key), draws(key), narrow, wide, rejected, jax.config.jax_threefry_partitionable


def what_a_jitted_function_looks_like():
    jitted = jax.jit(lambda x, y: x)
    return len(inspect.signature(jitted, follow_wrapped=False).parameters), type(jitted).__name__ == "PjitFunction"


def the_name_of_a_precision():
    return str(jax.lax.Precision.HIGH) == "HIGH"


def the_older_name_of_a_tangent_type():
    return [jax.typeof(x).at_least_vspace().dtype == jax.float0 for x in (X, 1)]


def errors_of_a_prefix():
    errors = prefix_errors({"a": [0, 0], "b": 0, "c": (0,)}, {"a": [1], "b": [1, 2], "c": 1})
    return len(errors), "axes['a']" in str(errors[0]("axes")), len(prefix_errors([0, None], [(1, 2), None]))


def typed_keys_by_option():
    with jax.enable_custom_prng():
        typed = random.PRNGKey(3)
    return typed.shape, random.key_data(typed), random.PRNGKey(3)


def a_tracer_stays_on_its_device():
    return jax.jit(lambda x: 2 * jax.device_get(x))(X), type(jax.device_get([jnp.ones(2)])[0]) is np.ndarray


def an_array_with_nothing_masked():
    return jnp.array(np.ma.array(X, mask=False), dtype="float32")


def a_mask_drops_infinities():
    x, mask = jnp.array([np.nan, np.inf, -2.0, 1.0]), jnp.array([False, False, False, True])
    slope = jax.grad(lambda x: jnp.sum(x**2 * mask))(jnp.arange(4.0))
    return x * mask, np.array(mask) * x, jax.jit(jnp.multiply)(mask, x), 2.5 * mask, x[:, None] * mask[:2], slope


def a_scan_of_named_tuples_by_a_function_that_returns_plain_ones():
    Affine = collections.namedtuple("Affine", "scale shift")
    steps = Affine(jnp.linspace(0.5, 1, 7), jnp.arange(7.0))
    return jax.lax.associative_scan(lambda a, b: (a.scale * b.scale, a.shift * b.scale + b.shift), steps).shift
