"""The smallest programs of the kinds in which the soak has found a fault."""

import numpy as np
import pytest

import murni
import murni.numpy as jnp
from murni import lax, sharding


@pytest.mark.parametrize("count", [2, 3, 5])
def test_a_split_update_at_a_place_that_is_computed_from_constants(count):
    x, update = sharding.data_parallel((jnp.zeros(16), jnp.arange(1.0, 13)))
    found = murni.jit(lambda x, update: lax.dynamic_update_slice(x, update, [jnp.arange(count).sum()]))(x, update)
    start = min(sum(range(count)), 4)
    np.testing.assert_array_equal(found, np.pad(np.arange(1, 13), (start, 4 - start)))


@pytest.mark.parametrize("wrap", [lambda f: f, murni.jit], ids=["eager", "jit"])
def test_an_infinite_weight_meets_no_gap_of_a_spaced_input(wrap):
    convolve = wrap(lambda x, kernel: lax.conv_general_dilated(x, kernel, (1,), ((1, 1),), (2,)))
    found = convolve(jnp.ones((1, 1, 3)), jnp.array([[[1, np.inf, 1]]]))
    assert found.ravel().tolist() == [np.inf, 2, np.inf, 2, np.inf]  # As in JAX and PyTorch.
