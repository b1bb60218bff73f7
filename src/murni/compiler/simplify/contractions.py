"""Rules that regroup the terms of a sum of products.

dot(broadcast(x), y)              ->  a smaller dot
sum over b of x[b,i] * y[b,j]     ->  dot(x, y)
sum over i,j of (x[i] * y[j])**2  ->  sum(x**2) * sum(y**2)
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from murni.compiler.rewriting import Rewriter, Rules, identity
from murni.compiler.simplify.views import unbroadcast
from murni.core import dtypes
from murni.core.array import Array
from murni.core.sizes import estimate
from murni.primitives.arithmetic import abs_, add, clamp, div, mul, neg, shift_left, shift_right_logical, sub
from murni.primitives.elementwise import bitcast, convert
from murni.primitives.products import Labels, dot, dot_p
from murni.primitives.reductions import reduce, reduce_p
from murni.primitives.shapes import broadcast, broadcast_p, reshape, reshape_p, transpose, transpose_p, zeros
from murni.primitives.slicing import slice_, slice_p

RULES = Rules()

_MAX_FACTORS = 12
_WORTHWHILE = 8  # A product is factored only if it is this many times larger than its largest factor.


class Factor(NamedTuple):
    """An array with one label for each of its axes."""

    array: Array
    labels: tuple[int, ...]
    divides: bool = False

    def without_units(self) -> "Factor":
        kept = [(label, size) for label, size in zip(self.labels, self.array.shape) if size != 1]
        return Factor(reshape(self.array, [size for _, size in kept]), tuple(label for label, _ in kept), self.divides)

    def aligned(self, labels: tuple[int, ...]) -> Array:
        """The array, ready to broadcast against one with these labels."""
        sizes = dict(zip(self.labels, self.array.shape))
        ordered = transpose(self.array, [self.labels.index(label) for label in labels if label in sizes])
        return reshape(ordered, [sizes.get(label, 1) for label in labels])

    def summed_but(self, needed: set[int]) -> "Factor":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        return Factor(reduce(self.array, "sum", axes), tuple(label for label in self.labels if label in needed))


def _contract(x: Factor, y: Factor, result: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """The sum of x * y over every label that is not in `result`. A label that neither has is broadcast."""
    x, y = x.summed_but({*result, *y.labels}), y.summed_but({*result, *x.labels})
    present = [label for label in result if label in x.labels + y.labels]
    return broadcast(dot(x.array, y.array, x.labels, y.labels, present), shape, [result.index(a) for a in present])


@RULES.on(dot_p)
def smaller_operands(rewriter: Rewriter, x: Array, y: Array, labels: Labels) -> Array | None:
    """Transposes become labels; axes of size one, and those that an operand only repeats, go."""
    type = dot_p.infer(x.type, y.type, labels=labels)
    if not x.size or not y.size:
        return zeros(type)
    factors, changed = [], False
    for operand, own in zip((x, y), labels):
        if moved := rewriter.made(operand, transpose_p):
            order = moved.params["order"]
            operand, own, changed = moved.operands[0], tuple(own[order.index(a)] for a in range(len(own))), True
        repeats = rewriter.made(operand, broadcast_p) and operand.dtype.itemsize >= 4
        factors.append(Factor(unbroadcast(rewriter, operand) if repeats else operand, own).without_units())
        changed |= factors[-1].array.shape != operand.shape
    summed = [label for label, size in zip(labels[0], x.shape) if label not in labels[2] and size != 1]
    if not changed or any(label not in factors[0].labels + factors[1].labels for label in summed):
        return None
    return _contract(factors[0], factors[1], labels[2], type.shape)


@RULES.on(transpose_p)
def transposed_product(rewriter: Rewriter, x: Array, order: tuple[int, ...]) -> Array | None:
    if x.ndim != 2 or not (made := rewriter.made(x, dot_p)) or not rewriter.used_once(x):
        return None
    left, right, result = made.params["labels"]
    return dot(made.operands[0], made.operands[1], left, right, result[::-1])


@RULES.on(slice_p)
def slice_before_product(rewriter: Rewriter, x: Array, **params: Any) -> Array | None:
    """Rows and columns that are cut off at once need not be computed."""
    if not (made := rewriter.made(x, dot_p)) or not rewriter.used_once(x):
        return None
    *sides, result = made.params["labels"]
    bounds = dict(zip(result, zip(params["starts"], params["limits"], params["strides"])))
    left, right = (
        slice_(operand, *zip(*(bounds.get(label, (0, size, 1)) for label, size in zip(own, operand.shape))))
        if own
        else operand
        for operand, own in zip(made.operands, sides)
    )
    return dot_p.bind(left, right, **made.params)


def _factors(rewriter: Rewriter, whole: Factor) -> list[Factor] | None:
    """`whole` as a product of much smaller arrays, if it is one."""
    found: list[Factor] = []
    pending = [whole]
    while pending:
        if len(found) + len(pending) > _MAX_FACTORS:
            return None
        array, labels, divides = factor = pending.pop()
        if estimate(array.size) * _WORTHWHILE <= estimate(whole.array.size):
            found.append(factor)
            continue
        made = rewriter.made(array, mul, div, dot_p)
        if made is None or divides:
            return None
        if made.primitive is dot_p:
            *sides, result = made.params["labels"]
            if not set(sides[0]) <= set(result):
                return None
            pending += [Factor(x, tuple(labels[result.index(a)] for a in own)) for x, own in zip(made.operands, sides)]
        else:
            flags = (False, made.primitive is div)
            pending += [Factor(x, labels[len(labels) - x.ndim :], flag) for x, flag in zip(made.operands, flags)]
    return found


@RULES.on(reduce_p)
def sum_of_outer_products(rewriter: Rewriter, x: Array, kind: str, axes: tuple[int, ...]) -> Array | None:
    if kind != "sum" or x.dtype not in (dtypes.float32, dtypes.float64):
        return None
    kept = tuple(axis for axis in range(x.ndim) if axis not in axes)
    shape = tuple(x.shape[axis] for axis in kept)
    if (inner := _reshaped_product(rewriter, x)) is not None and (
        leading := _leading(inner.shape, shape, kept)
    ) is not None:
        return reshape(reduce(inner, "sum", range(leading, inner.ndim)), shape)
    return _regrouped(_factors(rewriter, Factor(x, tuple(range(x.ndim)))), kept, shape)


@RULES.on(dot_p)
def product_with_outer_product(rewriter: Rewriter, x: Array, y: Array, labels: Labels) -> Array | None:
    """A weighted sum of outer products: the weights scale one of their factors."""
    large, small = sorted(map(Factor, (x, y), labels), key=lambda factor: -estimate(factor.array.size))
    if set(small.labels) <= set(labels[2]) or x.dtype not in (dtypes.float32, dtypes.float64):
        return None
    found = (
        _factors(rewriter, large) if estimate(small.array.size) * _WORTHWHILE <= estimate(large.array.size) else None
    )
    return _regrouped(found and [*found, small], labels[2], dot_p.infer(x.type, y.type, labels=labels).shape)


@RULES.on(mul)
def square_before_reshape(rewriter: Rewriter, x: Array, y: Array) -> Array | None:
    inner = _reshaped_product(rewriter, x) if identity(x) == identity(y) else None
    return None if inner is None else reshape(mul(inner, inner), x.shape)


def _reshaped_product(rewriter: Rewriter, x: Array) -> Array | None:
    """If `x` is a reshaped outer product, such as a flattened gradient of one example: that product."""
    inner = made.operands[0] if (made := rewriter.made(x, reshape_p)) else None
    return inner if inner is not None and _factors(rewriter, Factor(inner, tuple(range(inner.ndim)))) else None


def _leading(sizes: tuple[int, ...], shape: tuple[int, ...], kept: tuple[int, ...]) -> int | None:
    """If the kept axes lead, and are a reshape of the first of `sizes`: how many those are."""
    counts = [n for n in range(len(sizes) + 1) if math.prod(sizes[:n]) == math.prod(shape)]
    return counts[0] if counts and kept == tuple(range(len(kept))) else None


def _regrouped(found: list[Factor] | None, kept: tuple[int, ...], shape: tuple[int, ...]) -> Array | None:
    """The sum of a product over all labels but `kept`, if its factors make up just two arrays."""
    if not found:
        return None
    factors = sorted((factor.without_units() for factor in found), key=lambda f: (f.divides, -estimate(f.array.size)))
    groups: list[list[Factor]] = []
    for factor in factors:
        hosts = [group for group in groups if set(factor.labels) <= set(group[0].labels)]
        if hosts:
            hosts[-1].append(factor)
        elif factor.divides:
            return None
        else:
            groups.append([factor])
    if len(groups) != 2:
        return None

    dtype, shared = factors[0].array.dtype, tuple(a for a in groups[0][0].labels if a in groups[1][0].labels)
    if len(factors) == 2 and all(a in kept or a in shared for factor in factors for a in factor.labels):
        return _contract(factors[0], factors[1], kept, shape)  # The terms are those of the original.
    if not set(shared) <= set(kept):
        return _contract(*_balanced(groups, shared), kept, shape)
    if dtype == dtypes.float32:  # Little arithmetic is left, and float64 has room for any product.
        wide = [[factor._replace(array=convert(factor.array, dtypes.float64)) for factor in own] for own in groups]
        return convert(_contract(_product(wide[0]), _product(wide[1]), kept, shape), dtype)
    exponents = [[_exponent(factor, kept) for factor in own] for own in groups]
    first, second = (_product([_scaled(f, e, 0) for f, e in zip(*pair)]) for pair in zip(groups, exponents))
    whole = _signed_sum(groups, exponents, kept)
    half = div(whole, 2)
    return mul(mul(_contract(first, second, kept, shape), _power(half, dtype)), _power(sub(whole, half), dtype))


def _product(group: list[Factor]) -> Factor:
    first, labels, _ = group[0]
    return Factor(
        functools.reduce(lambda a, f: (div if f.divides else mul)(a, f.aligned(labels)), group[1:], first), labels
    )


def _exponent(factor: Factor, labels: tuple[int, ...]) -> Factor:
    """For each place along `labels`, the binary exponent of the factor's largest element."""
    info, axes = np.finfo(factor.array.dtype), [axis for axis, own in enumerate(factor.labels) if own not in labels]
    bits = reduce(bitcast(abs_(factor.array), np.dtype(f"i{factor.array.itemsize}")), "max", axes)
    exponent = sub(shift_right_logical(bits, info.nmant), info.maxexp - 1)
    return Factor(clamp(exponent, info.minexp, info.maxexp - 2), tuple(own for own in factor.labels if own in labels))


def _power(exponent: Array, dtype: Any) -> Array:
    info = np.finfo(dtype)
    return bitcast(shift_left(add(clamp(exponent, info.minexp, info.maxexp - 1), info.maxexp - 1), info.nmant), dtype)


def _scaled(factor: Factor, exponent: Factor, target: Any) -> Factor:
    """With its largest element near 2**target. A power of two changes no digit."""
    shift = sub(target, exponent.aligned(factor.labels))
    return factor._replace(array=mul(factor.array, _power(shift, factor.array.dtype)))


def _signed_sum(groups: list[list[Factor]], exponents: list[list[Factor]], labels: tuple[int, ...]) -> Array:
    pairs = (pair for own in zip(groups, exponents) for pair in zip(*own))
    return functools.reduce(add, (neg(e.aligned(labels)) if f.divides else e.aligned(labels) for f, e in pairs))


def _balanced(groups: list[list[Factor]], shared: tuple[int, ...]) -> tuple[Factor, Factor]:
    """The groups' products, with half of the whole scale in each, so that neither leaves the range before the terms."""
    exponents = [[_exponent(factor, shared) for factor in own] for own in groups]
    whole = _signed_sum(groups, exponents, shared)

    def product(group: list[Factor], own: list[Factor], half: Array) -> Factor:
        # The factors with more axes than the shared ones take the scale, so their small elements keep the most room.
        takers = [not f.divides and len(f.labels) == len(group[0].labels) for f in group]
        share, scaled = div(half, sum(takers)), []
        for position, (factor, exponent) in enumerate(zip(group, own)):
            target = sub(half, mul(share, sum(takers) - 1)) if not position else share
            scaled.append(
                _scaled(factor, exponent, Factor(target, shared).aligned(factor.labels) if takers[position] else 0)
            )
        return _product(scaled)

    half = div(whole, 2)
    return product(groups[0], exponents[0], half), product(groups[1], exponents[1], sub(whole, half))
