"""Recurrent cells, and the layers that run them over a whole sequence."""

from typing import Any, ClassVar

from murni import numpy as jnp
from murni import random
from murni.core import dtypes, tree
from murni.core.array import Array, as_array
from murni.nn._dropout import Dropout
from murni.nn._layer_tools import example, invalid, size, uniform
from murni.nn._module import Module
from murni.nn.functions import sigmoid
from murni.primitives.effects import fail_where
from murni.primitives.elementwise import select
from murni.transforms.control.scan import scan


def _from_input(cell: Any, input: Array) -> Array:
    """What the input of one step, or of each, and the bias add to all gates."""
    product = jnp.inner(input, cell.weight_ih)
    return product if cell.bias is None else product + cell.bias


class GRUCell(Module):
    """One step of a gated recurrent unit: `hidden = cell(input, hidden)`. Gates are ordered reset, update, new."""

    weight_ih: Array
    weight_hh: Array
    bias: Array | None
    bias_n: Array | None
    input_size: int
    hidden_size: int

    def __init__(
        self, input_size: int, hidden_size: int, use_bias: bool = True, dtype: Any = None, *, key: Array
    ) -> None:
        self.input_size = size(self, "input_size", input_size)
        width = self.hidden_size = size(self, "hidden_size", hidden_size)
        keys = random.split(key, 4)
        self.weight_ih = uniform(keys[0], (3 * width, input_size), width, dtype)
        self.weight_hh = uniform(keys[1], (3 * width, width), width, dtype)
        self.bias = uniform(keys[2], (3 * width,), width, dtype) if use_bias else None
        self.bias_n = uniform(keys[3], (width,), width, dtype) if use_bias else None

    def __call__(self, input: Any, hidden: Any, *, key: Array | None = None) -> Array:
        from_input = _from_input(self, example(self, input, self.input_size))
        return self._step(from_input, example(self, hidden, self.hidden_size, name="hidden state"))[0]

    def _step(self, from_input: Array, hidden: Array) -> tuple[Array, ...]:
        x, h = jnp.split(from_input, 3), jnp.split(jnp.matmul(self.weight_hh, hidden), 3)
        reset, update = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
        candidate = jnp.tanh(x[2] + reset * (h[2] if self.bias_n is None else h[2] + self.bias_n))
        return (candidate + update * (hidden - candidate),)


class LSTMCell(Module):
    """One step of an LSTM: `h, c = cell(input, (h, c))`. Gates are ordered input, forget, cell, output."""

    weight_ih: Array
    weight_hh: Array
    bias: Array | None
    input_size: int
    hidden_size: int

    def __init__(
        self, input_size: int, hidden_size: int, use_bias: bool = True, dtype: Any = None, *, key: Array
    ) -> None:
        self.input_size = size(self, "input_size", input_size)
        width = self.hidden_size = size(self, "hidden_size", hidden_size)
        keys = random.split(key, 3)
        self.weight_ih = uniform(keys[0], (4 * width, input_size), width, dtype)
        self.weight_hh = uniform(keys[1], (4 * width, width), width, dtype)
        self.bias = uniform(keys[2], (4 * width,), width, dtype) if use_bias else None

    def __call__(self, input: Any, hidden: tuple[Any, Any], *, key: Array | None = None) -> tuple[Array, Array]:
        return self._step(
            _from_input(self, example(self, input, self.input_size)),
            example(self, hidden[0], self.hidden_size, name="hidden state"),
            example(self, hidden[1], self.hidden_size, name="cell state"),
        )

    def _step(self, from_input: Array, hidden: Array, cell: Array) -> tuple[Array, Array]:
        admit, forget, candidate, show = jnp.split(from_input + jnp.matmul(self.weight_hh, hidden), 4)
        cell = sigmoid(forget) * cell + sigmoid(admit) * jnp.tanh(candidate)
        return sigmoid(show) * jnp.tanh(cell), cell


def _sweep(cell: Any, x: Array, real: Array | None, state: list[Array], reverse: bool) -> tuple[list[Array], Array]:
    """The last state and all hidden ones. A step that is not `real` keeps the state, and gives zeros."""
    from_input = _from_input(cell, x)
    dtype = jnp.result_type(from_input, *tree.leaves(cell), *state)

    def step(old: list[Array], given: tuple[Array, Array | None]) -> tuple[list[Array], Array]:
        new = list(cell._step(given[0], *old))
        if given[1] is None:
            return new, new[0]
        # Padded steps compute finite values, so their cotangents need none of the masks that `where` would carry.
        return [select(given[1], *pair) for pair in zip(new, old)], select(given[1], new[0], 0)

    return scan(step, [part.astype(dtype) for part in state], (from_input, real), reverse=reverse)


class _Recurrent(Module):
    cells: tuple[Any, ...]
    dropout: Dropout
    input_size: int
    hidden_size: int
    num_layers: int
    bidirectional: bool
    _cell: ClassVar[type]
    _states: ClassVar[tuple[str, ...]]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        use_bias: bool = True,
        *,
        dropout: float = 0.0,
        bidirectional: bool = False,
        dtype: Any = None,
        key: Array,
    ) -> None:
        self.input_size = size(self, "input_size", input_size)
        self.hidden_size = size(self, "hidden_size", hidden_size)
        self.num_layers, self.bidirectional = size(self, "num_layers", num_layers), bool(bidirectional)
        if dropout and num_layers == 1:
            raise invalid(self, "dropout acts between layers, and it has one. Put an nn.Dropout after it instead.")
        self.dropout, directions = Dropout(dropout), 1 + self.bidirectional
        widths = [input_size] * directions + [directions * hidden_size] * directions * (num_layers - 1)
        keys = random.split(key, len(widths))
        self.cells = tuple(self._cell(n, hidden_size, use_bias, dtype, key=own) for n, own in zip(widths, keys))

    def _real_steps(self, length: Any, steps: int) -> Array:
        length = as_array(length)
        if length.ndim or not dtypes.is_integer(length.dtype):
            raise invalid(self, f"its length must be one integer, not {length.type}. For a batch, use murni.vmap.")
        length = length if length.itemsize >= 4 else length.astype(dtypes.int32)
        message = f"{type(self).__name__}: the length {{}} must lie between 0 and the {{}} steps of its input."
        fail_where((length < 0) | (length > steps), ValueError, message, length, steps)
        return jnp.arange(steps) < length

    def _run(self, x: Any, initial: Any, length: Any, key: Array | None) -> tuple[Array, list[Array]]:
        x, shape = example(self, x, "steps", self.input_size), (len(self.cells), self.hidden_size)
        if initial is None:
            initial = [jnp.zeros(shape, self.cells[0].weight_hh.dtype)] * len(self._states)
        initial = [example(self, part, *shape, name=name) for part, name in zip(initial, self._states)]
        real = None if length is None else self._real_steps(length, x.shape[0])
        x = x if real is None else jnp.where(real[:, None], x, 0)  # The padding may hold NaN.
        directions, finals = 1 + self.bidirectional, []
        for layer in range(self.num_layers):
            if layer:
                x = self.dropout(x, key=None if key is None else random.fold_in(key, layer))
            outputs = []
            for place in range(layer * directions, (layer + 1) * directions):
                state = [part[place] for part in initial]
                final, output = _sweep(self.cells[place], x, real, state, reverse=place % directions == 1)
                finals.append(final)
                outputs.append(output)
            x = jnp.concatenate(outputs, 1)
        return x, [jnp.stack(parts) for parts in zip(*finals)]


class GRU(_Recurrent):
    """Layers of `GRUCell`s over a sequence: `outputs, hidden = gru(x, hidden)`. Shapes and options are `LSTM`'s."""

    _cell = GRUCell
    _states = ("hidden state",)

    def __call__(
        self, x: Any, hidden: Any = None, length: Any = None, *, key: Array | None = None
    ) -> tuple[Array, Array]:
        outputs, (last,) = self._run(x, None if hidden is None else [hidden], length, key)
        return outputs, last


class LSTM(_Recurrent):
    """Layers of `LSTMCell`s over a sequence: `outputs, (h, c) = lstm(x, (h, c))`. The states default to zeros.

    `x` is [steps, input_size], and `outputs` [steps, directions * hidden_size]. A state is [cells, hidden_size], with
    the `cells` of each layer together, the forward one first. Steps from `length` on are padding: they change no
    state, and their outputs are zero. `dropout` acts between layers, and needs a key in training.
    """

    _cell = LSTMCell
    _states = ("hidden state", "cell state")

    def __call__(
        self, x: Any, hidden: tuple[Any, Any] | None = None, length: Any = None, *, key: Array | None = None
    ) -> tuple[Array, tuple[Array, Array]]:
        if hidden is not None and not (isinstance(hidden, tuple | list) and len(hidden) == 2):
            raise invalid(self, "its initial state must be a pair (h, c), or None for zeros.")
        outputs, (h, c) = self._run(x, hidden, length, key)
        return outputs, (h, c)
