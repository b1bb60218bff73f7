"""Batches of rows from arrays and memory maps."""

import abc
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from murni import random
from murni.core import tree
from murni.core.array import Array, NumpyArray, host_data
from murni.nn._paths import named_leaves


def positive(name: str, value: Any) -> int:
    if not hasattr(value, "__index__") or operator.index(value) < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {value!r}.")
    return operator.index(value)


class Epochs(abc.ABC):
    """An endless sequence of batches that visits the data once an epoch. Iteration gives the first epoch."""

    def __init__(self, key: Array | None) -> None:
        self._key = key
        self._planned: tuple[int, Any] = (-1, None)

    @abc.abstractmethod
    def __len__(self) -> int:
        """The number of batches in an epoch."""

    @abc.abstractmethod
    def _plan(self, key: Array | None) -> Any:
        """The order of one epoch."""

    @abc.abstractmethod
    def _batch(self, plan: Any, position: int) -> Any: ...

    def __getitem__(self, step: int) -> Any:
        """The batch of this step, counted from 0 across all epochs."""
        if operator.index(step) < 0:
            raise IndexError(f"Steps count from 0, so there is no step {step}.")
        epoch, position = divmod(operator.index(step), len(self))
        planned = self._planned
        if planned[0] != epoch:
            planned = self._planned = epoch, self._plan(None if self._key is None else random.fold_in(self._key, epoch))
        return self._batch(planned[1], position)

    def steps(self, start: int = 0, stop: int | None = None) -> Iterator[Any]:
        """The batches from step `start` up to `stop`, or without end."""
        return map(self.__getitem__, itertools.count(start) if stop is None else range(start, stop))

    def epoch(self, number: int) -> Iterator[Any]:
        """The batches of one epoch. With a key, each epoch has its own order."""
        return self.steps(number * len(self), (number + 1) * len(self))

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(0)


def shuffled(key: Array | None, count: int) -> NumpyArray:
    return np.arange(count) if key is None else np.asarray(random.permutation(key, count))


def filled_up(rows: NumpyArray, size: int) -> tuple[NumpyArray, NumpyArray]:
    """`rows` repeated to `size`, and which are not repeats. Real examples keep NaN out of a masked loss."""
    return np.resize(rows, size), np.arange(size) < len(rows)


class Batches(Epochs):
    """Batches of rows from a pytree of arrays or memory maps of one length, as NumPy arrays. Only those rows are read.

    With a `key`, every epoch is shuffled anew. The last, short batch is left out (`remainder="drop"`), is kept
    ("keep"), or is filled up with repeats ("pad"); then every batch is a pair `(batch, mask of the real rows)`.
    """

    def __init__(self, arrays: Any, batch_size: int, *, key: Array | None = None, remainder: str = "drop") -> None:
        super().__init__(key)
        if remainder not in ("drop", "keep", "pad"):
            raise ValueError(f"remainder must be 'drop', 'keep' or 'pad', not {remainder!r}.")
        lengths: dict[int, str] = {}
        for name, leaf in named_leaves(arrays):
            if not getattr(leaf, "shape", ()):
                raise TypeError(
                    f"Batches needs arrays with at least one axis, but {name or 'the data'} is {leaf!r:.40}. "
                    "Convert lists with numpy.array, or use Buckets for ragged data."
                )
            lengths.setdefault(leaf.shape[0], name)
        if len(lengths) != 1:
            found = ", ".join(f"{length} at {name!r}" for length, name in lengths.items()) or "no arrays"
            raise ValueError(f"Batches needs arrays with one number of rows, but found {found}.")
        self._arrays, self._rows = tree.tree_map(_as_numpy, arrays), next(iter(lengths))
        self._size, self._remainder = positive("batch_size", batch_size), remainder
        if not len(self):
            remedy = " Use a smaller batch_size, or remainder='pad'." if self._rows else ""
            raise ValueError(f"{self._rows} rows make no batch of {batch_size}.{remedy}")

    def __len__(self) -> int:
        return self._rows // self._size if self._remainder == "drop" else -(-self._rows // self._size)

    def _plan(self, key: Array | None) -> NumpyArray | None:
        return None if key is None else shuffled(key, self._rows)

    def _batch(self, plan: NumpyArray | None, position: int) -> Any:
        start, stop = position * self._size, min((position + 1) * self._size, self._rows)
        rows, mask = np.arange(start, stop) if plan is None else plan[start:stop], None
        if self._remainder == "pad":
            rows, mask = filled_up(rows, self._size)
        batch = tree.tree_map(lambda x: np.asarray(x[rows]), self._arrays)
        return batch if mask is None else (batch, mask)


def _as_numpy(leaf: Any) -> Any:
    return host_data(leaf) if hasattr(leaf, "__array__") else leaf
