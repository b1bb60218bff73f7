"""Names that exist so that libraries import say so when they are used."""

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import hijax, pallas
from jax.experimental.layout import Format, Layout
from jax.interpreters import batching


class Special:
    pass


batching.register_vmappable(Special, int, int, None, None, None)
x = jnp.ones((2, 2))
assert not isinstance(x, jax.Ref)
for use in (
    lambda: jax.new_ref(x),
    lambda: pallas.pallas_call(abs),
    lambda: hijax.HiPrimitive("new").bind(x),
    lambda: type("New", (hijax.HiPrim,), {})()(x),
    lambda: jax.vmap(lambda x, special: x)(x, Special()),
    lambda: jax.device_put(x, Format(Layout((1, 0)), x.sharding)),
):
    with pytest.raises(NotImplementedError, match="alias for Murni"):
        use()
print("refused")
