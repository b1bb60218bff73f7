"""How eigenvectors and singular vectors move: by the reduced resolvent at their own value.

For a Hermitian `a`, column j of the result is the pseudo-inverse of `values[j] - a` times column j of the operand. The
SVD is that problem for `[[0, a], [a^H, 0]]`, with two bases and two operands. The formula goes through every vector,
but the result depends smoothly on `a` and on vector j alone. As a primitive it is differentiated that way, so vectors
that tie spoil no derivative, of any order, of the others.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from murni.core.array import Array, NumpyArray, adopt
from murni.core.lists import cut
from murni.core.primitive import Factors, Linear, Primitive, Rule
from murni.core.sizes import surely
from murni.core.tracing import EAGER, under
from murni.core.types import ArrayType
from murni.lax.linalg import _matrices as mx
from murni.lax.linalg._lapack import batch_stacks, stack_factors
from murni.lax.linalg._triangular import require_constant
from murni.primitives.arithmetic import abs_, add
from murni.primitives.cotangents import Cotangent, Mask
from murni.primitives.elementwise import conj, eq, or_, select, where
from murni.primitives.shapes import broadcast_to, instantiate


def reciprocal(x: Array, exists: Array) -> Array:
    return select(exists, 1 / select(exists, x, 1), mx.not_a_number(x.dtype))


def _off_diagonal(x: Array) -> Array:
    return select(eq(mx.rows(x), mx.columns(x)), 0, x)


def inverse_gaps(values: Array) -> Array:
    """Column j holds what vector j takes of each other one. It has a NaN if value j ties with another, to rounding."""
    row, column = mx.as_row(values), mx.as_column(values)
    noise = 4 * float(np.finfo(values.dtype).eps) * (abs_(row) + abs_(column))
    return _off_diagonal(reciprocal(row - column, abs_(row - column) > noise))


def overlaps(x: Array, y: Array) -> Array:
    """The inner product of each pair of columns, as a row."""
    return mx.folded(conj(x) * y, "sum", -2)


def images(a: Array, vectors: Sequence[Array]) -> list[Array]:
    """The Hermitian matrix times its one block of vectors, or that of the SVD times its two."""
    if len(vectors) == 1:
        return [image(a, vectors[0])]
    return [image(a, vectors[1]), image(mx.adjoint(a), vectors[0])]


def image(a: Array, vectors: Array) -> Array:
    """`a @ vectors`. Its transpose drops a masked vector, which is finite but may have a NaN for its own tangent."""
    return image_p.bind(a, vectors)[0]


def _columns_in_use(cotangents: Sequence[Cotangent | None]) -> Array | None:
    masks = [c.mask for c in cotangents if c]
    if not all(masks):
        return None
    return functools.reduce(or_, [mx.folded(mask.force(), "or", -2) for mask in masks if mask])


def _masked(x: Array, in_use: Array | None) -> Cotangent:
    return Cotangent(x) if in_use is None else Cotangent(where(in_use, x, 0), Mask.of(broadcast_to(in_use, x.shape)))


def _jvp_image(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Array]]:
    (a, vectors), (da, dvectors) = primals, tangents
    terms = [image(x, y) for x, y in ((da, vectors), (a, dvectors)) if x is not None and y is not None]
    return [image(a, vectors)], [functools.reduce(add, terms)]


def _transpose_image(cotangents: Sequence[Cotangent], a: Any, vectors: Any) -> list[Cotangent | None]:
    in_use, value = _columns_in_use(cotangents), cotangents[0].value
    if isinstance(vectors, Linear):
        require_constant(a)
        return [None, _masked(image(mx.transposed(a), value), in_use)]
    result = mx.product(value, mx.transposed(_masked(vectors, in_use).value))
    return [_masked(result, None if in_use is None else mx.folded(in_use, "or", -1)), None]


def _on_stacks(name: str, infer: Rule, expand: Rule, jvp: Rule, transpose: Rule) -> Primitive:
    def evaluate(*operands: NumpyArray) -> list[NumpyArray]:
        with under(EAGER):
            return [result.buffer for result in expand(*map(adopt, operands))]

    def factors(*types: ArrayType) -> Factors:
        return stack_factors(types[0].ndim - 2, types, infer(*types))

    rules: dict[str, Any] = {"jvp": jvp, "masked_transpose": transpose, "factors": factors, "expand": expand}
    primitive: Primitive = Primitive(
        name, infer, evaluate, batch=batch_stacks(lambda: primitive), multiple=True, **rules
    )
    return primitive


image_p = _on_stacks(
    "image_of_vectors",
    lambda a, vectors: [ArrayType((*a.shape[:-1], vectors.shape[-1]), a.dtype)],
    lambda a, vectors: [mx.product(a, vectors)],
    _jvp_image,
    _transpose_image,
)


def resolved(a: Array, values: Array, bases: Sequence[Array], sides: Sequence[Array]) -> list[Array]:
    return resolvent_p.bind(a, values, *bases, *sides)


def _halves(blocks: Sequence[Any]) -> list[list[Any]]:
    return cut(blocks, len(blocks) // 2)


def _expand(a: Array, values: Array, *blocks: Array) -> list[Array]:
    bases, sides = _halves(blocks)
    parts = [mx.product(mx.adjoint(basis), side) for basis, side in zip(bases, sides)]
    if len(bases) == 1:
        return [mx.product(bases[0], inverse_gaps(values) * parts[0])]
    row, sums = mx.as_row(values), mx.as_row(values) + mx.as_column(values)
    alike = (parts[0] + parts[1]) * (0.5 * inverse_gaps(values))
    apart = (parts[0] - parts[1]) * (0.5 * _off_diagonal(reciprocal(sums, sums > 0)))
    results = []
    for basis, side, part, turn in zip(bases, sides, parts, (alike + apart, alike - apart)):
        results.append(mx.product(basis, turn))
        if not surely(*basis.shape[-2:]):  # What the basis leaves out has the value zero.
            results[-1] += (side - mx.product(basis, part)) * reciprocal(row, row > 0)
    return results


def _jvp(primals: Sequence[Array], tangents: Sequence[Any]) -> tuple[list[Array], list[Array]]:
    """With `P` the projection on the vector itself, `dR = R (da - dvalue) R - dP R - R dP`."""
    (a, values, *blocks), (da, dvalues, *moved) = primals, tangents
    (bases, sides), (dbases, dsides) = _halves(blocks), _halves(moved)
    results, dsides = resolved(a, values, bases, sides), [instantiate(d, x.type) for d, x in zip(dsides, sides)]
    if da is None:
        return results, resolved(a, values, bases, dsides)
    drifts = [
        dside + pushed - x * mx.as_row(dvalues) - dbasis * overlaps(basis, side)
        for dside, pushed, x, dbasis, basis, side in zip(dsides, images(da, results), results, dbases, bases, sides)
    ]
    across = resolved(a, values, bases, drifts)
    return results, [y - basis * overlaps(dbasis, x) for y, basis, dbasis, x in zip(across, bases, dbases, results)]


def _transpose(cotangents: Sequence[Cotangent | None], a: Any, values: Any, *blocks: Any) -> list[Cotangent | None]:
    """The resolvent is Hermitian. A column that reaches only masked results is left out."""
    bases, sides = _halves(blocks)
    require_constant(a, values, *bases)
    given = [conj(instantiate(c and c.value, side.type)) for c, side in zip(cotangents, sides)]
    in_use = _columns_in_use(cotangents)
    results = [_masked(conj(x), in_use) for x in resolved(a, values, bases, given)]
    return [None] * (2 + len(bases)) + [x if isinstance(side, Linear) else None for x, side in zip(results, sides)]


def _infer(a: ArrayType, values: ArrayType, *blocks: ArrayType) -> list[ArrayType]:
    return [type.strong for type in _halves(blocks)[1]]


resolvent_p = _on_stacks("reduced_resolvent", _infer, _expand, _jvp, _transpose)
