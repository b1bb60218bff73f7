"""Unit quaternions [..., 4], with the scalar last, to and from the other forms of a rotation."""

import functools
import math

import murni.numpy as mnp
from murni.core.array import Array
from murni.lax._common import require
from murni.lax._special.series import polynomial

_SMALL = 1e-2  # A squared angle. Below it, series replace the quotients whose derivatives cancel.
_POLAR_STEPS = 7  # Enough for a matrix whose condition number is 1e6.


def _squared_norm(x: Array) -> Array:
    return (x * x).sum(-1, keepdims=True)


def normalised(q: Array) -> Array:
    return q / mnp.linalg.norm(q, axis=-1, keepdims=True)


def _joined(vector: Array, scalar: Array) -> Array:
    return mnp.concatenate([vector, scalar], -1)


def conjugate(q: Array) -> Array:
    return _joined(-q[..., :3], q[..., 3:])


def product(p: Array, q: Array) -> Array:
    (u, s), (v, t) = (p[..., :3], p[..., 3:]), (q[..., :3], q[..., 3:])
    return _joined(s * v + t * u + mnp.cross(u, v), s * t - (u * v).sum(-1, keepdims=True))


def canonical(q: Array) -> Array:
    """Of `q` and `-q`, the one whose first nonzero of w, x, y and z is positive."""
    x, y, z, w = mnp.unstack(q, axis=-1)
    leading = functools.reduce(lambda first, second: mnp.where(first == 0, second, first), (w, x, y, z))
    return mnp.where(leading[..., None] < 0, -q, q)


def from_rotvec(vector: Array) -> Array:
    square = _squared_norm(vector)
    angle, small = mnp.sqrt(square), square < _SMALL
    sine, cosine = ([(-0.25) ** k / math.factorial(2 * k + odd) for k in range(6)] for odd in (1, 0))
    scale = mnp.where(small, polynomial(square, sine) / 2, mnp.sin(angle / 2) / angle)
    return _joined(scale * vector, mnp.where(small, polynomial(square, cosine), mnp.cos(angle / 2)))


def to_rotvec(q: Array) -> Array:
    q = canonical(q)
    vector, w = q[..., :3], q[..., 3:]
    square = _squared_norm(vector)
    near = polynomial(square / (w * w), [(-1) ** k / (2 * k + 1) for k in range(9)]) / w
    return 2 * vector * mnp.where(square < _SMALL, near, mnp.arctan2(mnp.sqrt(square), w) / mnp.sqrt(square))


def from_mrp(mrp: Array) -> Array:
    square = _squared_norm(mrp)
    return _joined(2 * mrp, 1 - square) / (1 + square)


def to_mrp(q: Array) -> Array:
    q = canonical(q)
    return q[..., :3] / (1 + q[..., 3:])


def _matrix(*rows: list[Array]) -> Array:
    return mnp.stack([mnp.stack(row, -1) for row in rows], -2)


def to_matrix(q: Array) -> Array:
    x, y, z, w = mnp.unstack(q, axis=-1)
    return _matrix(
        [w * w + x * x - y * y - z * z, 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), w * w - x * x + y * y - z * z, 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), w * w - x * x - y * y + z * z],
    )


def _nearest_rotation(m: Array) -> Array:
    """Newton's iteration for the polar factor, scaled by the determinant. NaN unless that is positive."""
    m = m / mnp.abs(m).max((-2, -1), keepdims=True)
    for _ in range(_POLAR_STEPS):
        cofactors = mnp.cross(mnp.roll(m, -1, -2), mnp.roll(m, -2, -2))
        determinant = (m[..., :1, :] * cofactors[..., :1, :]).sum(-1, keepdims=True)
        scale = determinant ** (-1 / 3)
        m = (m + cofactors * scale) * (scale / 2)
    return m


def from_matrix(m: Array) -> Array:
    """Shepperd's method (1978): each row below is a multiple of the quaternion, and the longest is accurate."""
    (a, b, c), (d, e, f), (g, h, i) = (mnp.unstack(row, axis=-1) for row in mnp.unstack(_nearest_rotation(m), axis=-2))
    outer = _matrix(
        [1 + a - e - i, b + d, c + g, h - f],
        [b + d, 1 - a + e - i, f + h, c - g],
        [c + g, f + h, 1 - a - e + i, d - b],
        [h - f, c - g, d - b, 1 + a + e + i],
    )
    longest = mnp.diagonal(outer, 0, -2, -1).argmax(-1)
    return normalised(mnp.take_along_axis(outer, longest[..., None, None], -2)[..., 0, :])


def euler_axes(seq: str, least: int) -> tuple[list[int], bool]:
    """The axes that a sequence such as "xyz" names, and whether they turn with the body."""
    require(
        least <= len(seq) <= 3 and (set(seq) <= set("xyz") or set(seq) <= set("XYZ")),
        f"A sequence has {'up to ' * (least < 3)}3 axes, all of 'xyz' (fixed) or all of 'XYZ' (moving), not {seq!r}.",
        ValueError,
    )
    require(all(map(str.__ne__, seq, seq[1:])), f"{seq!r} turns twice in a row about one axis. Merge them.", ValueError)
    return ["xyz".index(letter) for letter in seq.lower()], seq.isupper()


def from_euler(angles: Array, axes: list[int], intrinsic: bool) -> Array:
    turns = [
        mnp.stack([*(mnp.sin(half) if i == axis else mnp.zeros_like(half) for i in range(3)), mnp.cos(half)], -1)
        for axis, half in zip(axes, mnp.unstack(angles / 2, axis=-1))
    ]
    return functools.reduce(product, turns if intrinsic else turns[::-1])


def to_euler(q: Array, axes: list[int], intrinsic: bool) -> Array:
    """The method of Bernardes and Viollet (2022). In gimbal lock, the last angle is zero."""
    i, j, k = axes[::-1] if intrinsic else axes
    is_proper, k = i == k, 3 - i - j
    sign = (i - j) * (j - k) * (k - i) // 2
    a, b, c, d = q[..., 3], q[..., i], q[..., j], sign * q[..., k]
    if not is_proper:
        a, b, c, d = a - c, b + d, c + a, d - b
    middle = 2 * mnp.arctan2(mnp.hypot(c, d), mnp.hypot(a, b))
    half_sum, half_difference = mnp.arctan2(b, a), mnp.arctan2(d, c)
    margin, turn = max(1e-7, 4 * float(mnp.finfo(q.dtype).eps)), 1 if intrinsic else -1
    half_sum, half_difference = (
        mnp.where(middle > math.pi - margin, turn * half_difference, half_sum),
        mnp.where(middle < margin, turn * half_sum, half_difference),
    )
    first, last = half_sum - half_difference, half_sum + half_difference
    if not is_proper:
        middle, last = middle - math.pi / 2, sign * last
    angles = mnp.stack([last, middle, first] if intrinsic else [first, middle, last], -1)
    return mnp.where(mnp.abs(angles) > math.pi, angles - 2 * math.pi * mnp.sign(angles), angles)
