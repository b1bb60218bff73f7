"""Arrays from other things: nested lists, NumPy, buffers, DLPack and files."""

import operator
import warnings
from typing import Any, NoReturn

import numpy as np

from murni.core import dlpack, dtypes, tree
from murni.core.array import Array, Concrete, adopt, as_array, from_numpy, host_data, is_python_scalar, require_fit
from murni.core.digits import unrounded
from murni.core.dtypes import DType
from murni.core.placed import Placed
from murni.core.tracing import Tracer
from murni.numpy._promotion import cast, joined_type, kind
from murni.primitives.elementwise import convert_p
from murni.primitives.shapes import reshape
from murni.primitives.slicing import concatenate
from murni.transforms.jit.placement import places_result

_NUMBERS = {bool, int, float, complex}


def _foreign(value: Any) -> Any:
    """An Array or NumPy data for anything that is no list, number or Array."""
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    if value is None:
        raise ValueError("None is not a valid value for an array. Use nan for a missing number.")
    return host_data(value)


def _survey(nested: Any, samples: dict[Any, Any]) -> Any:
    """`nested` with foreign leaves converted. `samples` gains one leaf of each type."""
    if isinstance(nested, list | tuple):
        classes = set(map(type, nested))
        if classes <= _NUMBERS:
            samples.update({cls: cls() for cls in classes})
            return nested
        return [_survey(item, samples) for item in nested]
    leaf = nested if isinstance(nested, Array | int | float | complex | np.generic) else _foreign(nested)
    samples[leaf.type if isinstance(leaf, Array) else getattr(leaf, "dtype", type(leaf))] = leaf
    return leaf


def _stacked(nested: Any, dtype: DType) -> Array:
    if not isinstance(nested, list | tuple):
        return cast(nested, dtype)
    if set(map(type, nested)) <= _NUMBERS:
        return from_numpy(np.array(nested, dtype), dtype)
    rows = [_stacked(item, dtype) for item in nested]
    if len(shapes := {row.shape for row in rows}) > 1:
        raise ValueError(
            f"The items of a list must have one shape to make an array, but have {sorted(shapes, key=str)}."
        )
    return concatenate([reshape(row, (1, *row.shape)) for row in rows], 0)


@np.errstate(all="ignore")
def _from_nested(nested: Any, dtype: DType | None) -> Array:
    samples: dict[Any, Any] = {}
    nested = _survey(nested, samples)
    promoted = joined_type(*samples.values())[0] if samples else dtypes.default_float()
    if dtype is None and any(isinstance(sample, np.ndarray | np.generic | Array) for sample in samples.values()):
        for leaf in tree.leaves(nested) if promoted.kind in "iu" else ():
            require_fit(leaf, promoted)
    dtype = promoted if dtype is None else dtype
    if any(isinstance(sample, Array) for sample in samples.values()):
        return _stacked(nested, dtype)
    return adopt(np.array(nested, dtype))


def _own_copy(x: Array) -> Array:
    """A copy that outlives the deletion or donation of `x`."""
    if type(x) is Placed:  # Donation copies a buffer that two arrays share.
        return Placed(list(x.shards), x.type, x.sharding)
    return Concrete(x.buffer.copy(), x.type) if isinstance(x, Concrete) else x


@places_result
def array(
    object: Any,
    dtype: Any = None,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    *,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """An Array from an array, a number, nested lists of those, or a buffer. Mutable data is always copied."""
    if order not in ("K", "C", "A", None):
        raise NotImplementedError(f"An Array has no memory order to choose, so order={order!r} is not available.")
    dtype = None if dtype is None else dtypes.explicit(dtype)
    if isinstance(object, list | tuple):
        result = _from_nested(object, dtype)
    elif is_python_scalar(object):
        if isinstance(object, int) and dtype is not None and dtypes.is_integer(dtype):
            object = np.array(object, dtype)  # Raises if it does not fit.
        result = as_array(object) if dtype is None else cast(object, dtype)
    else:
        source = object if isinstance(object, Array) else _foreign(object)
        result = as_array(source) if dtype is None else cast(source, dtype)
        result = _own_copy(result) if copy and result is source else result
    return reshape(result, (1,) * (operator.index(ndmin) - result.ndim) + result.shape) if ndmin else result


@places_result
def asarray(
    a: Any,
    dtype: Any = None,
    order: str | None = None,
    *,
    copy: bool | None = None,
    device: Any = None,
    out_sharding: Any = None,
) -> Array:
    """Like `array`, but an Array that needs no conversion is returned as it is."""
    if copy is False and not (isinstance(a, Array) and (dtype is None or dtypes.explicit(dtype) == a.dtype)):
        raise ValueError(f"asarray cannot convert this {type(a).__name__} without a copy. Use copy=None.")
    return array(a, dtype, bool(copy), order)


def copy(a: Any, order: str | None = None) -> Array:
    """A copy of `a`."""
    return array(as_array(a), order=order)


@places_result
def astype(x: Any, dtype: Any, /, *, copy: bool = False, device: Any = None) -> Array:
    """`x` converted to `dtype`. Floats round toward zero and saturate when they become integers."""
    dtype = dtypes.explicit(float if dtype is None else dtype)
    is_complex = kind(x) == "c" if isinstance(x, Array) else np.iscomplexobj(_foreign(x))
    if is_complex and dtypes.kind(dtype) in "iuf":
        message = "Casting complex values to real discards the imaginary part. Take .real first."
        warnings.warn(message, np.exceptions.ComplexWarning, stacklevel=2)
    result = cast(x, dtype)
    if result is x and dtype in dtypes.WIDENED and (isinstance(x, Tracer) or unrounded(x) is not None):
        result = convert_p.bind(x, dtype=dtype, weak=False)  # From here on it has 32 bits by the user's choice.
    return _own_copy(result) if copy else result


@places_result
def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An Array from any object that exports DLPack. Memory that its owner may change is copied."""
    if isinstance(x, Array):
        return asarray(x, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise TypeError(f"A {type(x).__name__} has no __dlpack__ method. Convert it with asarray instead.")
    return asarray(host_data(x) if hasattr(x, "__array__") else dlpack.view(x), copy=copy)


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0) -> Array:
    """A vector copied from the bytes of `buffer`, which `dtype` describes as it would to NumPy."""
    return array(np.frombuffer(buffer, dtype, count, offset), dtype)


def fromstring(string: str, dtype: Any = float, count: int = -1, *, sep: str) -> Array:
    """A vector of the numbers written in `string`."""
    return array(np.fromstring(string, dtype, count, sep=sep), dtype)


def _consumes(name: str) -> NoReturn:
    raise NotImplementedError(
        f"{name} consumes its source, which a traced function would do only once. "
        f"Use asarray(numpy.{name}(...)) outside of any transformation."
    )


def fromfile(*args: Any, **kwargs: Any) -> NoReturn:
    """Always raises, as in JAX: read with NumPy and call `asarray`."""
    _consumes("fromfile")


def fromiter(*args: Any, **kwargs: Any) -> NoReturn:
    """Always raises, as in JAX: read with NumPy and call `asarray`."""
    _consumes("fromiter")


def array_repr(
    arr: Any, max_line_width: int | None = None, precision: int | None = None, suppress_small: bool | None = None
) -> str:
    """The `repr` that NumPy would give the array."""
    return np.array_repr(np.asarray(arr), max_line_width, precision, suppress_small)


def load(file: Any, *args: Any, **kwargs: Any) -> Any:
    """`numpy.load`, with the contents of a .npy file as an Array."""
    loaded = np.load(file, *args, **kwargs)
    if not isinstance(loaded, np.ndarray):
        return loaded
    if loaded.dtype == np.dtype("V2"):  # How NumPy writes bfloat16.
        loaded = loaded.view(dtypes.bfloat16)
    return from_numpy(loaded) if loaded.dtype.newbyteorder("=") in dtypes.KINDS else loaded
