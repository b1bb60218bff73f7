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
