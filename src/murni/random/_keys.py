"""Keys, and the bits that Threefry makes from them."""

import math
from typing import Any

import numpy as np

from murni.core import dtypes, settings
from murni.core.array import Array, as_array, is_array_like, scalar
from murni.core.dtypes import DType, uint32, uint64
from murni.core.errors import ConcretizationTypeError
from murni.core.sizes import as_size
from murni.core.source import at, user_source
from murni.core.types import Shape
from murni.primitives.arithmetic import shift_left, shift_right_logical, threefry
from murni.primitives.elementwise import bitcast, convert, or_, xor
from murni.primitives.shapes import full, iota, reshape
from murni.primitives.slicing import concatenate, slice_axis
from murni.random import _paired
from murni.transforms.diagnostics import key_reuse
from murni.transforms.jit.fast_eager import LARGE, fast_eager

_ALGORITHM = "threefry2x32"
Key = Array  # For annotations.


def complaint(error: type[Exception], name: str, message: str) -> Exception:
    return error(f"random.{name}: {message}{at(user_source())}")


def static_shape(name: str, shape: Any) -> Shape:
    try:
        sizes = tuple(map(as_size, shape if isinstance(shape, tuple) or np.iterable(shape) else [shape]))
    except ConcretizationTypeError:
        raise
    except TypeError:
        raise complaint(TypeError, name, f"a shape is a tuple of integers, not {shape!r:.80}.") from None
    if any(size < 0 for size in sizes):
        raise complaint(ValueError, name, f"the shape {sizes} has a negative size. Sizes must be zero or more.")
    return sizes


def _packed(name: str, keys: Any) -> Array:
    """Typed or raw keys as one uint64 each."""
    array = as_array(keys) if is_array_like(keys) else None
    if array is not None and array.dtype == dtypes.key:
        return bitcast(array, uint64)
    if array is None or array.dtype != uint32 or array.shape[-1:] != (2,):
        found = f"{keys!r:.80}" if array is None else array.type
        raise complaint(TypeError, name, f"expected a key, but got {found}. Make one with murni.random.key(seed).")
    wide = convert(array, uint64)
    high, low = (reshape(slice_axis(wide, wide.ndim - 1, i, i + 1), wide.shape[:-1]) for i in (0, 1))
    return or_(shift_left(high, 32), low)


def _raw(packed: Array) -> Array:
    column = reshape(packed, (*packed.shape, 1))
    return convert(concatenate([shift_right_logical(column, 32), column], packed.ndim), uint32)


def _keys(packed: Array, typed: bool) -> Array:
    return bitcast(packed, dtypes.key) if typed else _raw(packed)


def _single(name: str, key: Any) -> Array:
    packed = _packed(name, key)
    if packed.ndim:
        message = f"it takes a single key, not a batch of shape {packed.shape}. Pick one, or map over them with vmap."
        raise complaint(ValueError, name, message)
    return packed


def single(name: str, key: Any) -> Array:
    """The key of a draw as a uint64: the form in which all private functions of this package take keys."""
    packed = _single(name, key)
    key_reuse.note_draw(name, as_array(key))
    return packed


def child(key: Array, number: int, of: int = 2) -> Array:
    """Key `number` of those that `key` splits into."""
    return _paired.child(key, number, of) if settings.current().paired_words else threefry(key, number)


@fast_eager(jit_from=LARGE)
def children(key: Array, *, shape: Shape) -> Array:
    if settings.current().paired_words:
        return _paired.children(key, shape)
    counters = reshape(iota(uint64, (math.prod(shape),), 0), shape) if shape else full((), 0, uint64)
    return threefry(key, counters)


@fast_eager(jit_from=LARGE)
def random_bits(key: Array, *, shape: Shape, dtype: DType) -> Array:
    """For the shape (), `key` may be a batch, which gives one value each."""
    if settings.current().paired_words:
        return _paired.random_bits(key, shape, dtype)
    words = children(key, shape=shape)
    return words if dtype == uint64 else convert(xor(shift_right_logical(words, 32), words), dtype)


def streams(key: Array, count: int, shape: Shape, dtype: DType) -> list[Array]:
    """Independent arrays of bits, for a `count` that is a power of 2. Each block of Threefry fills 64 bits of them."""
    if count == 1:
        return [random_bits(key, shape=shape, dtype=dtype)]
    needed = count if dtype == uint64 else count // 2
    blocks = [children(child(key, i, of=needed) if needed > 1 else key, shape=shape) for i in range(needed)]
    return blocks if dtype == uint64 else [convert(half, dtype) for x in blocks for half in (x >> 32, x)]


def _check_algorithm(name: str, *choices: Any) -> None:
    for choice in choices:
        if not (choice is None or choice is dtypes.key or (isinstance(choice, str) and choice == _ALGORITHM)):
            raise complaint(ValueError, name, f"the only generator is {_ALGORITHM!r}, not {choice!r}. Leave it out.")


def _one_integer(name: str, what: str, value: Any) -> Array:
    array = as_array(value) if is_array_like(value) else None
    if array is None or array.ndim or dtypes.kind(array.dtype) not in "biu":
        found = f"{value!r:.80}" if array is None else array.type
        raise complaint(TypeError, name, f"{what} must be one integer, not {found}. For many, use vmap.")
    return array


def _seeded(name: str, seed: Any) -> Array:
    if isinstance(seed, int | np.integer):
        seed = int(seed)
        if not -(2**63) <= seed < 2**64:
            raise complaint(OverflowError, name, f"the seed {seed} needs more than 64 bits. Use a smaller one.")
        seed = np.uint64(seed % 2 ** (64 if settings.current().x64 else 32))  # As in JAX, so that the draws are its.
    array = _one_integer(name, "the seed", seed)
    return convert(array if array.itemsize == 8 else convert(array, uint32), uint64)


def key(seed: Any, *, impl: Any = None, dtype: Any = None) -> Array:
    """A key from an integer seed."""
    _check_algorithm("key", impl, dtype)
    return bitcast(_seeded("key", seed), dtypes.key)


def PRNGKey(seed: Any, *, impl: Any = None) -> Array:
    """A raw key, of type uint32[2], from an integer seed. It draws the same values as `key(seed)`."""
    _check_algorithm("PRNGKey", impl)
    return _raw(_seeded("PRNGKey", seed))


def key_data(keys: Any) -> Array:
    """The two uint32 words of each key, along a new last axis."""
    return _raw(_packed("key_data", keys))


def wrap_key_data(key_bits_array: Any, *, impl: Any = None, dtype: Any = None) -> Array:
    """The inverse of `key_data`."""
    _check_algorithm("wrap_key_data", impl, dtype)
    return bitcast(_packed("wrap_key_data", key_bits_array), dtypes.key)


def key_impl(keys: Any) -> str:
    """The name of the generator behind `keys`."""
    _packed("key_impl", keys)
    return _ALGORITHM


def key_dtype(impl_spec: Any = None) -> DType:
    """The dtype of keys."""
    _check_algorithm("key_dtype", impl_spec)
    return dtypes.key


def clone(key: Any) -> Array:
    """The same key, which a traced function may now draw from more than once without a warning."""
    _packed("clone", key)
    key_reuse.note_clone(as_array(key))
    return as_array(key)


@fast_eager(jit_from=LARGE)
def _split(key: Array, *, shape: Shape, typed: bool) -> Array:
    return _keys(children(key, shape=shape), typed)


@fast_eager(jit_from=LARGE)
def _fold_in(key: Array, counter: Array, *, typed: bool) -> Array:
    return _keys(threefry(key, counter), typed)


@fast_eager
def split(key: Any, num: Any = 2) -> Array:
    """`num` independent keys; `num` may be a shape."""
    shape = static_shape("split", num)
    return _split(_single("split", key), shape=shape, typed=key.dtype == dtypes.key)


def fold_in(key: Any, data: Any) -> Array:
    """The key that `key` gives for the 32-bit integer `data`."""
    if isinstance(data, int):
        if not 0 <= data < 2**32:
            raise complaint(OverflowError, "fold_in", f"{data} does not fit in uint32. Reduce it modulo 2**32.")
        counter: Array = scalar(data, uint64)
    else:
        counter = convert(convert(_one_integer("fold_in", "the data", data), uint32), uint64)
    return _fold_in(_single("fold_in", key), counter, typed=key.dtype == dtypes.key)
