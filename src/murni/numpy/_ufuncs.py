"""Universal functions: elementwise operations that also reduce, accumulate and update."""

import math
import operator
from collections.abc import Callable
from typing import Any

from murni.core import dtypes
from murni.core.array import Array, as_array
from murni.numpy import _arithmetic, _logic, _reductions, _transcendental
from murni.numpy._arguments import canonical_axes, refuse_out
from murni.numpy._conversion import asarray
from murni.numpy._indexing import getitem
from murni.numpy._promotion import as_bool, cast
from murni.numpy._shapes import along, ravel
from murni.numpy._taking import take
from murni.numpy._updates import IndexedArray
from murni.numpy._vectorize import vectorize
from murni.primitives import elementwise as ew
from murni.primitives import shapes, slicing
from murni.primitives.arithmetic import add as add_positions
from murni.primitives.indexing import as_position, gather
from murni.primitives.overflow import checked_sum
from murni.transforms.control.scan import scan
from murni.transforms.shapes import eval_shape

Function = Callable[..., Any]


class ufunc:
    """An elementwise function with NumPy's methods. Make one from a function of scalars with `frompyfunc`.

    `call`, `reduce`, `accumulate`, `at` and `reduceat` replace the general forms, which are loops.
    """

    def __init__(
        self,
        func: Function,
        /,
        nin: int,
        nout: int,
        *,
        name: str | None = None,
        nargs: int | None = None,
        identity: Any = None,
        call: Function | None = None,
        reduce: Function | None = None,
        accumulate: Function | None = None,
        at: Function | None = None,
        reduceat: Function | None = None,
    ) -> None:
        self.__name__, self.__doc__ = name or getattr(func, "__name__", "ufunc"), func.__doc__
        self.nin, self.nout, self.nargs = operator.index(nin), operator.index(nout), nargs or nin
        self.identity = identity
        self._call = call or vectorize(func)
        self._reduce, self._accumulate = reduce or self._reduce_by_loop, accumulate or self._accumulate_by_loop
        self._at, self._reduceat = at or self._at_by_loop, reduceat or self._reduceat_by_loop

    def __repr__(self) -> str:
        return f"<murni.numpy.ufunc '{self.__name__}'>"

    def __reduce_ex__(self, protocol: Any) -> Any:
        """This module's own are pickled by name, like functions."""
        return self.__name__ if globals().get(self.__name__) is self else super().__reduce_ex__(protocol)

    def __call__(self, *args: Any, out: None = None, where: None = None) -> Any:
        if out is not None or where is not None:
            raise NotImplementedError(f"{self.__name__} takes no out= or where=. Apply where() to its result.")
        return self._call(*args)

    def _require_binary(self, method: str, out: Any = None) -> None:
        refuse_out(f"{self.__name__}.{method}", out)
        if (self.nin, self.nout) != (2, 1):
            raise ValueError(f"{method} needs a ufunc of two operands and one result, which {self.__name__} is not.")

    def reduce(
        self,
        a: Any,
        axis: Any = 0,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = None,
    ) -> Array:
        """Combine the elements along `axis`, from first to last."""
        self._require_binary("reduce", out)
        return self._reduce(as_array(a), axis=axis, dtype=dtype, keepdims=keepdims, initial=initial, where=where)

    def accumulate(self, a: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        """Every partial result of `reduce` along `axis`."""
        self._require_binary("accumulate", out)
        return self._accumulate(as_array(a), axis=operator.index(axis), dtype=dtype)

    def reduceat(self, a: Any, indices: Any, axis: int = 0, dtype: Any = None, out: None = None) -> Array:
        """`reduce` over the stretch from each index to the next; the element at the index where that is empty."""
        self._require_binary("reduceat", out)
        return self._reduceat(as_array(a), asarray(indices), axis=operator.index(axis), dtype=dtype)

    def outer(self, A: Any, B: Any, /) -> Array:
        """The function of each element of `A` with each element of `B`."""
        self._require_binary("outer")
        A, B = as_array(A), as_array(B)
        return self._call(shapes.reshape(A, A.shape + (1,) * B.ndim), B)

    def at(self, a: Any, indices: Any, b: Any = None, /, *, inplace: bool = True) -> Array:
        """A copy of `a` with the function applied at `indices`, once for each time that an element is named."""
        if inplace:
            raise NotImplementedError("Arrays are immutable, so ufunc.at cannot work in place. Pass inplace=False.")
        if (b is None) != (self.nin == 1):
            raise ValueError(f"{self.__name__}.at needs {self.nin - 1} operands after the indices.")
        return self._at(as_array(a), indices) if b is None else self._at(as_array(a), indices, b)

    def _closed(self, a: Array, dtype: Any) -> Array:
        """`a` in the dtype that the function's results have."""
        sample = shapes.zeros(a.type.with_shape(()))
        return ew.convert(a, eval_shape(self._call, sample, sample).dtype if dtype is None else dtypes.explicit(dtype))

    def _step(self, total: Array, x: Array) -> Array:
        return cast(self._call(total, x), total.dtype)

    def _reduce_by_loop(self, a: Array, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any) -> Array:
        axes, a = canonical_axes(axis, a.ndim), self._closed(a, dtype)
        others = [i for i in range(a.ndim) if i not in axes]
        shape = (math.prod(a.shape[i] for i in axes), *(a.shape[i] for i in others))

        def rows_of(x: Array) -> Array:
            return shapes.reshape(shapes.transpose(x, [*axes, *others]), shape)

        initial, rows = self.identity if initial is None else initial, rows_of(a)
        if initial is not None:
            start = shapes.broadcast_to(cast(initial, a.dtype), shape[1:])
        elif where is None and shape[0]:
            start, rows = getitem(rows, 0), getitem(rows, slice(1, None))
        else:
            raise ValueError(f"{self.__name__} has no identity, so with where= or an empty axis it needs initial=.")

        def step(total: Array, row: tuple[Array, Array | None]) -> tuple[Array, None]:
            combined = self._step(total, row[0])
            return combined if row[1] is None else ew.where(row[1], combined, total), None

        result = scan(step, start, (rows, None if where is None else rows_of(_reductions.as_mask(where, a))))[0]
        return _reductions.with_axes_kept(result, a, axes, keepdims)

    def _accumulate_by_loop(self, a: Array, axis: int, dtype: Any) -> Array:
        a, axis = along(self._closed(a, dtype), axis)
        if not a.size:
            return a
        rows = shapes.move_axis(a, axis, 0)
        rest = scan(
            lambda total, x: (self._step(total, x),) * 2, gather(rows, [0], [0]), getitem(rows, slice(1, None))
        )[1]
        return shapes.move_axis(slicing.concatenate([getitem(rows, slice(1)), rest], 0), 0, axis)

    def _reduceat_by_loop(self, a: Array, indices: Array, axis: int, dtype: Any) -> Array:
        if indices.ndim != 1:
            raise ValueError(f"reduceat takes a vector of indices, not {indices.type}.")
        a, axis = along(self._closed(a, dtype), axis)
        rows = shapes.move_axis(a, axis, 0)
        starts = shapes.reshape(as_position(indices), (indices.size,) + (1,) * (a.ndim - 1))
        ends = slicing.pad_axis(starts, rows.shape[0], 0, -1, 1)

        def step(state: tuple[Array, Array], row: Array) -> tuple[tuple[Array, Array], None]:
            i, totals = state
            within = ew.and_(ew.lt(starts, i), ew.lt(i, ends))
            return (add_positions(i, 1), ew.where(within, self._step(totals, row), totals)), None

        (_, totals), _ = scan(step, (shapes.full((), 0, starts.dtype), take(rows, indices, 0)), rows)
        return shapes.move_axis(totals, 0, axis)

    def _at_by_loop(self, a: Array, indices: Any, *operands: Any) -> Array:
        if not operands:
            return IndexedArray(a, indices).apply(self._call)
        places = getitem(shapes.reshape(shapes.iota(dtypes.int32, (a.size,), 0), a.shape), indices)

        def step(flat: Array, pair: tuple[Array, Array]) -> tuple[Array, None]:
            element = IndexedArray(flat, pair[0])
            return element.set(self._step(element.get(mode="clip"), pair[1]), mode="clip"), None

        pairs = ravel(places), ravel(shapes.broadcast_to(as_array(operands[0]), places.shape))
        return shapes.reshape(scan(step, ravel(a), pairs)[0], a.shape) if places.size else a


def frompyfunc(func: Function, /, nin: int, nout: int, *, identity: Any = None) -> ufunc:
    """A `ufunc` from a traceable function of `nin` scalars."""
    return ufunc(func, nin, nout, identity=identity)


def _binary(function: Function, identity: Any = None, update: str | None = None, **methods: Any) -> ufunc:
    if update:
        methods["at"] = lambda a, indices, b: getattr(IndexedArray(a, indices), update)(b)
    return ufunc(function, 2, 1, identity=identity, call=function, **methods)


def _by_primitive(how: str, function: Function, prepare: Function = as_array) -> Function:
    def reduce(a: Array, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any) -> Array:
        a = prepare(a if dtype is None else cast(a, dtypes.explicit(dtype)))
        if how in ("max", "min"):
            return _reductions.reduced(a, how, axis, keepdims, initial, where)
        result = _reductions.reduced(a, how, axis, keepdims, None, where)
        return result if initial is None else function(result, cast(initial, a.dtype))

    return reduce


def _extreme(how: str, function: Function) -> ufunc:
    def accumulate(a: Array, axis: int, dtype: Any) -> Array:
        return _reductions.running(asarray(a, dtype), how, axis)

    return _binary(function, None, how, reduce=_by_primitive(how, function), accumulate=accumulate)


def _bitwise(how: str, function: Function, identity: Any, prepare: Function = as_array) -> ufunc:
    return _binary(function, identity, reduce=_by_primitive(how, function, prepare))


def _sums_at(a: Array, indices: Array, axis: int, dtype: Any) -> Array:
    """The loop keeps a running sum, so floats accumulate in 64 bits."""

    def total(terms: Array) -> Array:
        wide = dtypes.WIDENED.get(dtypes.computed_in(terms.dtype), terms.dtype)
        return ew.convert(add._reduceat_by_loop(terms, indices, axis, wide), terms.dtype)

    return checked_sum(total, add._closed(a, dtype), a.size, a.dtype if dtype is None else None)


add = _binary(_arithmetic.add, 0, "add", reduce=_reductions.sum, accumulate=_reductions.cumsum, reduceat=_sums_at)
multiply = _binary(_arithmetic.multiply, 1, "multiply", reduce=_reductions.prod, accumulate=_reductions.cumprod)
subtract = _binary(_arithmetic.subtract, None, "subtract")
negative = ufunc(_arithmetic.negative, 1, 1, call=_arithmetic.negative)
maximum, minimum = _extreme("max", _arithmetic.maximum), _extreme("min", _arithmetic.minimum)
bitwise_and = _bitwise("and", _logic.bitwise_and, -1)
bitwise_or = _bitwise("or", _logic.bitwise_or, 0)
bitwise_xor = _bitwise("xor", _logic.bitwise_xor, 0)
logical_and = _bitwise("and", _logic.logical_and, True, as_bool)
logical_or = _bitwise("or", _logic.logical_or, False, as_bool)
logical_xor = _bitwise("xor", _logic.logical_xor, False, as_bool)
logaddexp = _binary(_transcendental.logaddexp, -math.inf)
logaddexp2 = _binary(_transcendental.logaddexp2, -math.inf)
