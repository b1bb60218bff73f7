"""Recurrent cells. Run one over a sequence with `lax.scan`."""

from typing import Any

from murni import numpy as jnp
from murni import random
from murni.core.array import Array
from murni.nn._layer_tools import example, size, uniform
from murni.nn._module import Module
from murni.nn.functions import sigmoid


def _gate_inputs(cell: Any, input: Any, hidden: Any) -> tuple[Array, Array]:
    """What the input, with the bias, and the hidden state each add to all gates."""
    from_input = jnp.matmul(cell.weight_ih, example(cell, input, cell.input_size))
    from_hidden = jnp.matmul(cell.weight_hh, example(cell, hidden, cell.hidden_size, name="hidden state"))
    return from_input if cell.bias is None else from_input + cell.bias, from_hidden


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
        x, h = (jnp.split(part, 3) for part in _gate_inputs(self, input, hidden))
        reset, update = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
        candidate = jnp.tanh(x[2] + reset * (h[2] if self.bias_n is None else h[2] + self.bias_n))
        return candidate + update * (hidden - candidate)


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
        from_input, from_hidden = _gate_inputs(self, input, hidden[0])
        admit, forget, candidate, show = jnp.split(from_input + from_hidden, 4)
        cell = example(self, hidden[1], self.hidden_size, name="cell state")
        cell = sigmoid(forget) * cell + sigmoid(admit) * jnp.tanh(candidate)
        return sigmoid(show) * jnp.tanh(cell), cell
