"""Whatever takes `out_sharding` or `device` puts its result there, with the same values."""

import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import nn, random

CALLS = {
    "reshape": lambda x, to: x.reshape(8, 2, out_sharding=to),
    "flatten": lambda x, to: x.flatten(out_sharding=to),
    "repeat": lambda x, to: x.repeat(2, 0, out_sharding=to),
    "dot": lambda x, to: x.dot(x, out_sharding=to),
    "astype": lambda x, to: x.astype(int, device=to),
    "get": lambda x, to: x.at[:, 1:].get(out_sharding=to),
    "add": lambda x, to: x.at[1].add(5, out_sharding=to),
    "tensordot": lambda x, to: mnp.linalg.tensordot(x, x, axes=1, out_sharding=to),
    "scaled initialiser": lambda x, to: nn.initializers.normal(2)(random.key(0), x.shape, out_sharding=to),
    "initialiser, by position": lambda x, to: nn.initializers.ones(None, x.shape, None, to),
}


@pytest.mark.filterwarnings("ignore::murni.errors.RecompilationWarning")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("transform", [lambda f: f, murni.jit], ids=["eager", "jit"])
def test_the_result_is_placed(name, transform):
    x, rows = mnp.arange(16.0).reshape(4, 4), murni.NamedSharding(murni.make_mesh((2,), ("rows",)), murni.P("rows"))
    found, expected = transform(lambda x: CALLS[name](x, rows))(x), CALLS[name](x, None)
    assert [len(shard.data) for shard in found.addressable_shards] == [len(expected) // 2] * 2
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("name", CALLS)
def test_a_placement_of_another_kind_is_refused(name):
    with pytest.raises((TypeError, ValueError), match="must be a sharding"):
        CALLS[name](mnp.ones((4, 4)), "rows")
