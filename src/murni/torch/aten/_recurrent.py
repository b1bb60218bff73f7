"""Recurrent layers. Each is one product of all its inputs, and then a scan."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import murni.numpy as jnp
from murni import lax, random
from murni.core.array import Array
from murni.nn.functions import relu, sigmoid, tanh
from murni.torch.aten import _random
from murni.torch.aten._operands import require
from murni.torch.aten._packing import layout, repacked, unpacked
from murni.torch.aten._products import linear
from murni.torch.aten._registry import named

State = tuple[Array, ...]
# The next state, from what the input and the hidden state give the gates, and from the last state.
Cell = Callable[[Array, Array, State], State]


def _lstm(from_input: Array, from_hidden: Array, state: State) -> State:
    admit, keep, candidate, emit = jnp.split(from_input + from_hidden, 4, axis=-1)
    memory = sigmoid(keep) * state[1] + sigmoid(admit) * tanh(candidate)
    return sigmoid(emit) * tanh(memory), memory


def _gru(from_input: Array, from_hidden: Array, state: State) -> State:
    x, h = jnp.split(from_input, 3, axis=-1), jnp.split(from_hidden, 3, axis=-1)
    candidate = tanh(x[2] + sigmoid(x[0] + h[0]) * h[2])
    return (candidate + sigmoid(x[1] + h[1]) * (state[0] - candidate),)


def _sweep(
    cell: Cell, x: Array, live: Array | None, state: State, weights: Sequence[Array], backward: bool
) -> tuple[State, Array]:
    """`weights` are those of the input and the hidden state, perhaps their biases, and perhaps a projection.

    A sequence keeps its state at the steps where it is not `live`.
    """
    input_bias, hidden_bias = weights[2:4] if len(weights) >= 4 else (None, None)

    def step(last: State, given: tuple[Array, Array | None]) -> tuple[State, Array]:
        hidden, *rest = cell(given[0], linear(last[0], weights[1], hidden_bias), last)
        state = linear(hidden, weights[-1]) if len(weights) % 2 else hidden, *rest
        if given[1] is not None:
            state = tuple(jnp.where(given[1][:, None], new, old) for new, old in zip(state, last))
        return state, state[0]

    return lax.scan(step, state, (linear(x, weights[0], input_bias), live), reverse=backward)


def _register(name: str, cell: Cell) -> None:
    def stacked(x: Array, live: Array | None, hx: Any, params: Sequence[Array], *options: Any) -> tuple[Array, ...]:
        has_biases, num_layers, dropout, train, bidirectional, key = options
        initial, directions = [hx] if isinstance(hx, Array) else hx, 1 + bidirectional
        count, spare = divmod(len(params), num_layers * directions)
        fits = not spare and count // 2 == 1 + has_biases
        require(fits, name, f"{len(params)} parameters do not fit {num_layers} layers of {directions} directions.")
        finals = []
        for layer in range(num_layers):
            if layer and train and dropout:
                x = _random.dropout(x, dropout, train, key=random.fold_in(_random.given(key, name), layer))
            outputs = []
            for backward, n in zip(range(directions), itertools.count(layer * directions)):
                weights = params[n * count : (n + 1) * count]
                final, output = _sweep(cell, x, live, tuple(part[n] for part in initial), weights, bool(backward))
                finals.append(final)
                outputs.append(output)
            x = jnp.concatenate(outputs, -1)
        return x, *(jnp.stack(parts) for parts in zip(*finals))

    def layers(
        input: Array,
        hx: Any,
        params: Sequence[Array],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        batch_first: bool,
        *,
        key: Array | None = None,
    ) -> tuple[Array, ...]:
        """The last layer's outputs, and the final states. It needs `key` only for dropout between layers."""
        x = jnp.swapaxes(input, 0, 1) if batch_first else input
        y, *finals = stacked(x, None, hx, params, has_biases, num_layers, dropout, train, bidirectional, key)
        return jnp.swapaxes(y, 0, 1) if batch_first else y, *finals

    def packed(
        data: Array,
        batch_sizes: Array,
        hx: Any,
        params: Sequence[Array],
        has_biases: bool,
        num_layers: int,
        dropout: float,
        train: bool,
        bidirectional: bool,
        *,
        key: Array | None = None,
    ) -> tuple[Array, ...]:
        """The same for a packed sequence."""
        live, rows = layout(batch_sizes, (hx if isinstance(hx, Array) else hx[0]).shape[1])
        x = unpacked(data, live, rows)
        y, *finals = stacked(x, live, hx, params, has_biases, num_layers, dropout, train, bidirectional, key)
        return repacked(y, live, rows, data.shape[0]), *finals

    def one_step(
        input: Array, hx: Any, w_ih: Array, w_hh: Array, b_ih: Array | None = None, b_hh: Array | None = None
    ) -> Any:
        state = (hx,) if isinstance(hx, Array) else tuple(hx)
        state = cell(linear(input, w_ih, b_ih), linear(state[0], w_hh, b_hh), state)
        return state[0] if isinstance(hx, Array) else state

    named(name, layers, ".input", random=True)
    named(f"{name}_packed", packed, f"{name}.data", random=True)
    named(f"{name}_cell", one_step)


_register("lstm", _lstm)
_register("gru", _gru)
_register("rnn_tanh", lambda x, h, _: (tanh(x + h),))
_register("rnn_relu", lambda x, h, _: (relu(x + h),))
