"""The order in which JAX before 0.5 took bits from Threefry: block `i` gives words `i` and `i + half` of a draw.

So each value depends on the size of its draw. Programs ask for it to reproduce their older results.
"""

import math

from murni.core.array import Array, scalar
from murni.core.dtypes import DType, uint32, uint64
from murni.core.sizes import estimate
from murni.core.types import Shape
from murni.primitives.arithmetic import threefry
from murni.primitives.elementwise import convert, select
from murni.primitives.shapes import iota, reshape
from murni.primitives.slicing import concatenate, slice_axis


def _blocks(key: Array, words: int) -> Array:
    """The blocks that hold so many words of 32 bits, along a new last axis."""
    if estimate(words) >= 2**32 - 1:
        raise ValueError(f"{words} random words are too many for one draw without jax_threefry_partitionable.")
    half = -(-words // 2)
    first = iota(uint64, (half,), 0)
    return threefry(key[..., None], first << 32 | select(first + half < words, first + half, 0))


def _words(key: Array, count: int) -> Array:
    blocks = _blocks(key, count)
    return slice_axis(convert(concatenate([blocks >> 32, blocks], key.ndim), uint32), key.ndim, 0, count)


def child(key: Array, number: int, count: int) -> Array:
    def word(n: int) -> Array:
        block = threefry(key, scalar(n % count << 32 | n % count + count, uint64))
        return block >> 32 if n < count else block << 32 >> 32

    return word(2 * number) << 32 | word(2 * number + 1)


def children(key: Array, shape: Shape) -> Array:
    pairs = reshape(convert(_words(key, 2 * math.prod(shape)), uint64), (*key.shape, *shape, 2))
    return pairs[..., 0] << 32 | pairs[..., 1]


def random_bits(key: Array, shape: Shape, dtype: DType) -> Array:
    size = math.prod(shape)
    if dtype == uint64:
        return reshape(_blocks(key, 2 * size), (*key.shape, *shape))
    per_word = 4 // dtype.itemsize
    words = _words(key, -(-size // per_word))
    parts = convert(words[..., None] >> iota(uint32, (per_word,), 0) * (8 * dtype.itemsize), dtype)
    return reshape(reshape(parts, (*key.shape, words.shape[-1] * per_word))[..., :size], (*key.shape, *shape))
