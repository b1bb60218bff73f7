"""Counter-based generators of random bits, with their state as an array."""

import enum
import math
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.core.dtypes import uint32, uint64
from murni.lax._common import ArrayLike, require, sizes_of
from murni.lax._shapes import stack
from murni.primitives.arithmetic import threefry
from murni.primitives.elementwise import convert
from murni.primitives.shapes import iota, reshape
from murni.transforms.jit.placement import places_result

_LOW = 2**32 - 1


class RandomAlgorithm(enum.IntEnum):
    """The generator of `rng_bit_generator`. The default is Philox."""

    RNG_DEFAULT = 0
    RNG_THREE_FRY = 1
    RNG_PHILOX = 2


def _swapped(x: Array) -> Array:
    return (x << 32) | (x >> 32)


def _philox(key: Array, low: Array, high: Array) -> list[Array]:
    """Ten rounds of Philox 4x32 (Salmon et al., 2011), on 32-bit words that are kept in 64 bits."""
    (k0, k1), (a, b), (c, d) = ((x & _LOW, x >> 32) for x in (key, low, high))
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ k0, second & _LOW, (first >> 32) ^ d ^ k1, first & _LOW
        k0, k1 = (k0 + 0x9E3779B9) & _LOW, (k1 + 0xBB67AE85) & _LOW
    return [a, b, c, d]


def _joined(words: Array) -> Array:
    return words[0::2] | (words[1::2] << 32)


@places_result
def rng_bit_generator(
    key: ArrayLike,
    shape: Any,
    dtype: Any = uint32,
    algorithm: RandomAlgorithm = RandomAlgorithm.RNG_DEFAULT,
    *,
    out_sharding: Any = None,
) -> tuple[Array, Array]:
    """The next state, and unsigned integers of random bits. `key` is a state: a seed and a counter of 64 bits each."""
    state, shape, dtype = as_array(key), sizes_of(shape), dtypes.explicit(dtype)
    require(
        (state.dtype, state.shape) in ((uint32, (4,)), (uint64, (2,))) and dtypes.kind(dtype) == "u",
        f"The generator needs a state of uint32[4] or uint64[2] and an unsigned dtype, not {state.type} and {dtype}.",
    )
    seed, counter = _joined(convert(state, uint64)) if state.dtype == uint32 else state
    is_threefry = RandomAlgorithm(algorithm) is RandomAlgorithm.RNG_THREE_FRY
    needed = math.prod(shape) * (2 if dtype == uint64 else 1)
    steps = -(-needed // (2 if is_threefry else 4))
    counters = counter + iota(uint64, (steps,), 0)
    if is_threefry:
        block = threefry(_swapped(seed), _swapped(counters))
        columns = [block >> 32, block & _LOW]
    else:
        columns = _philox(seed, counters, seed + convert(counters < counter, uint64))
    words = reshape(stack(columns, 1), (steps * len(columns),))[:needed]
    parts = [seed, counter + steps]
    following = stack(parts if state.dtype == uint64 else [word for x in parts for word in (x, x >> 32)])
    return convert(following, state.dtype), reshape(convert(_joined(words) if dtype == uint64 else words, dtype), shape)
