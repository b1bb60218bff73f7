"""Sequences of different lengths, padded: to the longest for `jit(shapes=)`, or to a few fixed shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from murni import random
from murni.core.array import Array, NumpyArray, host_data
from murni.data._batches import Epochs, filled_up, positive, shuffled

_SHORTEST_BUCKET = 8


def pad(sequences: Sequence[Any], length: int | None = None, value: Any = 0) -> tuple[NumpyArray, NumpyArray]:
    """Sequences stacked to [count, length, ...] with `value` after their ends, and a [count, length] mask of the data.

    `length` defaults to the longest. A sequence that is longer is an error, never cut.
    """
    arrays = [host_data(sequence) for sequence in sequences]
    if not arrays or any(array.ndim == 0 for array in arrays):
        raise ValueError("pad needs one or more sequences, each with at least one axis.")
    lengths = np.array([len(array) for array in arrays])
    length = int(lengths.max()) if length is None else length
    if lengths.max() > length:
        raise ValueError(f"Sequence {lengths.argmax()} has {lengths.max()} items, more than {length}. Cut it first.")
    filled = [array for array in arrays if len(array)] or arrays  # An empty list says nothing about its type.
    shapes = {array.shape[1:] for array in filled}
    if len(shapes) > 1:
        raise ValueError(
            f"Sequences may differ only along their first axis, but have items of shapes {sorted(shapes)}."
        )
    return _padded(arrays, length, value, shapes.pop(), np.result_type(*{array.dtype for array in filled}))


def _padded(sequences: Sequence[Any], length: int, value: Any, item: tuple[int, ...], dtype: Any) -> Any:
    if np.dtype(dtype).kind in "biu" and np.array(value).astype(dtype) != value:
        raise ValueError(f"The padding value {value!r} does not fit sequences of {dtype}. Choose another.")
    padded = np.full((len(sequences), length, *item), value, dtype)
    for row, sequence in zip(padded, sequences):
        if len(sequence):
            row[: len(sequence)] = sequence
    return padded, np.arange(length) < np.array([len(sequence) for sequence in sequences])[:, None]


class Buckets(Epochs):
    """Batches `(padded, mask, *rows)` of sequences of similar length, in one shape for each of `lengths`.

    Each sequence is padded to the first of `lengths` that holds it; they default to the powers of two from 8.
    A bucket's last batch is filled up with repeats whose mask is all false. `alongside` is an array, or several, with
    a row for each sequence, such as its label. With a `key`, every epoch is shuffled anew.
    """

    def __init__(
        self,
        sequences: Sequence[Any],
        batch_size: int,
        *,
        alongside: Any = (),
        lengths: Sequence[int] | None = None,
        value: Any = 0,
        key: Array | None = None,
    ) -> None:
        super().__init__(key)
        self._sequences, self._size, self._value = sequences, positive("batch_size", batch_size), value
        self._alongside = [host_data(array) for array in ([alongside] if hasattr(alongside, "shape") else alongside)]
        if not len(sequences) or any(array.shape[:1] != (len(sequences),) for array in self._alongside):
            raise ValueError(
                f"Buckets needs some sequences, and a row for each in every array alongside, but got {len(sequences)} "
                f"sequences and arrays of shapes {[array.shape for array in self._alongside]}."
            )
        sizes, kinds = np.zeros(len(sequences), int), set()
        for position in range(len(sequences)):
            array = host_data(sequences[position])
            if not array.ndim:
                raise ValueError(f"Sequence {position} is {sequences[position]!r:.40}. Give a list or an array.")
            sizes[position] = len(array)
            kinds |= {(array.shape[1:], array.dtype)} if len(array) else set()
        samples = pad([np.zeros((1, *shape), dtype) for shape, dtype in kinds] or [[0]], value=value)[0]
        self._item, self._dtype, longest = samples.shape[2:], samples.dtype, int(sizes.max())
        if lengths is None:
            lengths = [
                _SHORTEST_BUCKET << i for i in range(((max(longest, 1) - 1) // _SHORTEST_BUCKET).bit_length() + 1)
            ]
        self.lengths = sorted({positive("Each of lengths", length) for length in lengths})
        if longest > max(self.lengths, default=-1):
            raise ValueError(
                f"Sequence {sizes.argmax()} has {longest} items, more than any of {lengths}. Add a length."
            )
        self._bucket_of = np.searchsorted(self.lengths, sizes)
        self._count = int(np.sum(-(-np.bincount(self._bucket_of) // self._size)))

    def __len__(self) -> int:
        return self._count

    def _plan(self, key: Array | None) -> list[tuple[int, NumpyArray]]:
        within, between = (None, None) if key is None else random.split(key)
        order, batches = shuffled(within, len(self._bucket_of)), []
        for bucket, length in enumerate(self.lengths):
            rows = order[self._bucket_of[order] == bucket]
            batches += [(length, rows[start : start + self._size]) for start in range(0, len(rows), self._size)]
        return [batches[i] for i in shuffled(between, len(batches))]

    def _batch(self, plan: list[tuple[int, NumpyArray]], position: int) -> tuple[NumpyArray, ...]:
        length, (rows, real) = plan[position][0], filled_up(plan[position][1], self._size)
        sequences = [self._sequences[row] for row in rows.tolist()]
        padded, mask = _padded(sequences, length, self._value, self._item, self._dtype)
        return padded, mask & real[:, None], *(array[rows] for array in self._alongside)
