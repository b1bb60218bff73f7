"""Whatever takes `out_sharding` or `device` puts its result there, with the same values."""

import inspect

import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni import lax, nn, random
from murni.transforms.jit.placement import places_result

CALLS = {
    "reshape": lambda x, to: x.reshape(8, 2, out_sharding=to),
    "flatten": lambda x, to: x.flatten(out_sharding=to),
    "repeat": lambda x, to: x.repeat(2, 0, out_sharding=to),
    "dot": lambda x, to: x.dot(x, out_sharding=to),
    "astype": lambda x, to: x.astype(int, device=to),
    "get": lambda x, to: x.at[:, 1:].get(out_sharding=to),
    "add": lambda x, to: x.at[1].add(5, out_sharding=to),
    "tensordot": lambda x, to: mnp.linalg.tensordot(x, x, axes=1, out_sharding=to),
    "fftfreq": lambda x, to: mnp.fft.fftfreq(20, device=to),
    "rfftfreq": lambda x, to: mnp.fft.rfftfreq(6, device=to),
    "segment_sum": lambda x, to: murni.ops.segment_sum(x, mnp.array([0, 1, 1, 0]), 2, out_sharding=to),
    "ones_like": lambda x, to: mnp.ones_like(x, out_sharding=to),
    "full_like": lambda x, to: lax.full_like(x, 3, sharding=to),
    "reduce": lambda x, to: lax.reduce(x, 0.0, lax.add, [1], to),
    "ragged_dot": lambda x, to: lax.ragged_dot(x, mnp.stack([x, -x]), mnp.array([1, 3]), out_sharding=to),
    "convolution": lambda x, to: lax.conv_general_dilated(x[:, None], x[:1, None], [1], "SAME", out_sharding=to),
    "normal": lambda x, to: random.normal(random.key(0), x.shape, out_sharding=to),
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


@pytest.mark.parametrize("holder", [mnp, lax, random, murni.Array], ids=lambda holder: holder.__name__)
def test_no_function_declares_a_placement_and_drops_it(holder):
    functions = {name: x for name, x in vars(holder).items() if inspect.isfunction(x)}
    declaring = [
        n for n, x in functions.items() if {"device", "out_sharding"} & {*(inspect.unwrap(x).__kwdefaults__ or ())}
    ]
    assert declaring and not [name for name in declaring if functions[name].__code__ is not places_result(abs).__code__]
