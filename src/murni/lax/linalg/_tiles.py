"""Large triangular systems, Cholesky factors and LU, by loops over square tiles.

Nearly all the work is one small product, which is compiled once and runs near the peak. The loops leave out the tiles
that are known to be zero. A diagonal tile is solved by substitution, never by its inverse, so errors are as LAPACK's.
"""

from collections.abc import Callable, Sequence
from typing import Any

from murni.core import dtypes, tree
from murni.core.array import Array
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._elimination import eliminated, substituted, upper_cholesky
from murni.primitives.arithmetic import div, min_
from murni.primitives.elementwise import conj, eq, select
from murni.primitives.indexing import dynamic_slice, dynamic_update_slice, gather, scatter
from murni.primitives.products import dot
from murni.primitives.shapes import full, iota, reshape, transpose
from murni.transforms.control.cond import cond
from murni.transforms.control.scan import scan
from murni.transforms.control.while_loop import fori_loop

UNTILED = 256  # Rows. A smaller matrix would spend too much on padding and on copies.
_PANEL_BYTES = 256  # Of a row of right-hand sides that one task solves for: the width of a product's register tile.
_TILE = 64  # Rows. A larger tile would put more of the work into substitution, and a smaller one into loads and stores.


def _each(function: Callable[[Array], Array], count: int) -> Array:
    """The results for all numbers below `count`, which cores share out."""
    return scan(lambda _, number: (None, function(number)), None, iota(dtypes.int32, (count,), 0))[1]


def _at(x: Array, *place: Any) -> Array:
    """`x[place]`."""
    own = x.shape[len(place) :]
    return reshape(dynamic_slice(x, [*place, *[0] * len(own)], (*[1] * len(place), *own)), own)


def _with(x: Array, number: Array, new: Array) -> Array:
    return dynamic_update_slice(x, reshape(new, (1, *new.shape)), [number, *[0] * new.ndim])


def _in_tiles(x: Array, height: int, width: int, diagonal: bool = False) -> Array:
    """[tile's row, tile's column, row, column]. Whole tiles take padding: zeros, or the identity on the `diagonal`."""
    down, across = -(-x.shape[0] // height), -(-x.shape[1] // width)
    whole = mx.resized(x, down * height, across * width)
    if diagonal and whole.shape != x.shape:
        whole = select(eq(mx.rows(whole), mx.columns(whole)) & (mx.rows(whole) >= len(x)), 1, whole)
    return transpose(reshape(whole, (down, height, across, width)), (0, 2, 1, 3))


def _from_tiles(tiles: Array, shape: Sequence[int]) -> Array:
    down, across, height, width = tiles.shape
    return mx.resized(reshape(transpose(tiles, (0, 2, 1, 3)), (down * height, across * width)), *shape)


def _one_lane(x: Array) -> Array:
    return reshape(x, (*x.shape, 1))


def for_each_matrix(function: Callable[..., Any], *stacks: Array, **params: Any) -> list[Array]:
    return tree.leaves(scan(lambda _, matrices: (None, function(*matrices, **params)), None, stacks)[1])


def substitution(a: Array, b: Array, lower: bool, unit: bool, upper_only: bool) -> Array:
    """Each task takes a panel of right-hand sides through all the rows of tiles."""
    height = min(_TILE, len(a))  # A small matrix may have very many sides, which padding would multiply.
    width = min(_PANEL_BYTES * (_TILE // height) // dtypes.real_part(a.dtype).itemsize, b.shape[1])
    tiles = mx.stored(_in_tiles(a, height, height, diagonal=True))
    sides = transpose(_in_tiles(b, height, width), (1, 0, 2, 3))
    count, zero = len(tiles), full((), 0, dtypes.int32)

    def panel(number: Array) -> Array:
        end = min_(div((number + 1) * width + height - 1, height), count) if upper_only else count

        def solve(done: Array, x: Array) -> Array:
            i = done if lower else end - 1 - done

            def subtract(k: Array, rest: Array) -> Array:
                return rest - mx.product(_at(tiles, i, k), _at(x, k))

            rest = fori_loop(*((zero, i) if lower else (i + 1, end)), subtract, _at(sides, number, i))
            solved = substituted(_one_lane(_at(tiles, i, i)), _one_lane(rest), lower, unit)
            return _with(x, i, reshape(solved, rest.shape))

        return fori_loop(zero, end, solve, full(sides.shape[1:], 0, a.dtype))

    return _from_tiles(transpose(_each(panel, len(sides)), (1, 0, 2, 3)), b.shape)


def cholesky(a: Array) -> Array:
    """By rows of tiles of the upper factor, which is the transpose of the result. A failure gives NaN."""
    tiles = transpose(_in_tiles(a, _TILE, _TILE, diagonal=True), (1, 0, 3, 2))
    count, zero, blank = len(tiles), full((), 0, dtypes.int32), full((_TILE, _TILE), 0, a.dtype)

    def step(i: Array, u: Array) -> Array:
        """`u` has its tiles by columns."""

        def remainder(j: Array) -> Array:
            def subtract(k: Array, rest: Array) -> Array:
                return rest - dot(conj(_at(u, i, k)), _at(u, j, k), "ki", "kj", "ij")

            return fori_loop(zero, i, subtract, _at(tiles, i, j))

        def beside(j: Array) -> Array:
            return reshape(substituted(weights, _one_lane(remainder(j)), lower=True, unit=False), blank.shape)

        corner = reshape(upper_cholesky(_one_lane(remainder(i))), blank.shape)
        weights = _one_lane(mx.adjoint(corner))
        row = _each(lambda j: cond(j > i, lambda: beside(j), lambda: select(eq(j, i), corner, 0)), count)
        return dynamic_update_slice(u, reshape(row, (count, 1, _TILE, _TILE)), [0, i, 0, 0])

    u = fori_loop(zero, count, step, full(tiles.shape, 0, a.dtype))
    factor = mx.resized(reshape(mx.stored(transpose(u, (0, 3, 1, 2))), (count * _TILE, count * _TILE)), *a.shape)
    return select(mx.real_part(factor[-1, -1]) > 0, factor, mx.not_a_number(a.dtype))


def lu(a: Array) -> list[Array]:
    """Crout's method. No row is swapped: `L` is kept in the rows' first order, and gathered a tile at a time."""
    tiles = _in_tiles(a, _TILE, _TILE, diagonal=True)
    count, size, zero = len(tiles), len(tiles) * _TILE, full((), 0, dtypes.int32)
    panels, blank = (
        mx.stored(reshape(transpose(tiles, (1, 0, 2, 3)), (count, size, _TILE))),
        full(tiles.shape[2:], 0, a.dtype),
    )

    def step(i: Array, state: list[Array]) -> list[Array]:
        lower, upper, pivots, order = state  # Columns of tiles, tiles by columns, and a tail of places out of range.

        def remainder(rows: Array, j: Array, left: Callable[[Array], Array]) -> Array:
            def subtract(k: Array, rest: Array) -> Array:
                return rest - mx.product(left(k), _at(upper, j, k))

            return fori_loop(zero, i, subtract, gather(panels, [j, rows], [0, 1]))

        def below(j: Array) -> Array:
            rows = dynamic_slice(order, [j * _TILE], [_TILE])
            return remainder(rows, i, lambda k: gather(lower, [k, rows], [0, 1]))

        def beside(j: Array) -> Array:
            rest = _one_lane(remainder(rows[:_TILE], j, lambda k: _at(chosen, k)))
            return reshape(substituted(factors[:_TILE], rest, lower=True, unit=True), blank.shape)

        panel = _each(lambda j: cond(i + j < count, lambda: below(i + j), lambda: blank), count)
        factors, swaps, inner = eliminated(reshape(panel, (size, _TILE, 1)), len(a) - i * _TILE)
        rows = gather(order, [reshape(inner, (size,)) + i * _TILE], [0])
        chosen = mx.stored(transpose(gather(lower, [rows[:_TILE]], [1]), (1, 0, 2)))
        row = _each(lambda j: cond(j > i, lambda: beside(j), lambda: blank), count)
        return [
            scatter(lower, reshape(factors, (size, _TILE)), [i, rows], [0, 1], "set", unique=True),
            dynamic_update_slice(upper, reshape(row, (count, 1, _TILE, _TILE)), [0, i, 0, 0]),
            dynamic_update_slice(pivots, reshape(swaps, (_TILE,)) + i * _TILE, [i * _TILE]),
            dynamic_update_slice(order, rows, [i * _TILE]),
        ]

    places = iota(dtypes.int32, (2 * size,), 0)
    start = [full(panels.shape, 0, a.dtype), full(tiles.shape, 0, a.dtype), places[:size], places]
    lower, upper, pivots, order = fori_loop(zero, count, step, start)
    lower = transpose(reshape(gather(lower, [order[:size]], [1]), (count, _TILE, count, _TILE)), (0, 2, 1, 3))
    is_lower = iota(dtypes.int32, lower.shape, 0) >= iota(dtypes.int32, lower.shape, 1)
    factors = _from_tiles(select(is_lower, lower, transpose(upper, (1, 0, 2, 3))), a.shape)
    return [factors, pivots[: len(a)], order[: len(a)]]
