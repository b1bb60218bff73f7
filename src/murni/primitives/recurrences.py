"""Recurrences along an axis, a step at a time: for a symbolic size, which cannot be halved until it is one."""

from collections.abc import Callable, Sequence

from murni.core.array import Array
from murni.core.staging import stage
from murni.primitives.control import bind_scan
from murni.primitives.elementwise import convert
from murni.primitives.shapes import move_axis


def running(
    step: Callable[..., Array], start: Array, sequences: Sequence[Array], axis: int = 0, reverse: bool = False
) -> Array:
    """Each value of `state = step(state, *slices)` along `axis` of the `sequences`."""
    rows, state = [move_axis(x, axis, 0) for x in sequences], start.type

    def body(*values: Array) -> list[Array]:
        return [convert(step(*values), state.dtype, state.weak)] * 2

    graph, captured = stage(body, [state, *(x.type.with_shape(x.shape[1:]) for x in rows)])
    return move_axis(bind_scan(graph, captured, [start], rows, length=rows[0].shape[0], reverse=reverse)[1], 0, axis)
