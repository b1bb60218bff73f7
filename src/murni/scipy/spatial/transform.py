"""Rotations in three dimensions, and interpolation between them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import murni.numpy as mnp
from murni import random
from murni.core.array import Array
from murni.lax._common import require
from murni.numpy._promotion import as_inexact, promote_inexact
from murni.primitives.effects import fail_where
from murni.primitives.indexing import gather
from murni.scipy._grids import locate
from murni.scipy._records import register_attributes
from murni.scipy.spatial import _quaternions as quaternions

__all__ = ["Rotation", "Slerp"]


def _stack_of(what: str, value: Any, *shape: int) -> Array:
    x = as_inexact(mnp.asarray(value))
    message = f"{what} must be real and of the shape [..., {', '.join(map(str, shape))}], but are {x.type}."
    require(x.shape[-len(shape) :] == shape and not mnp.iscomplexobj(x), message, ValueError)
    return x


def _require_matching(first: Array, second: Array) -> None:
    require(
        all(m == n or 1 in (m, n) for m, n in zip(first.shape[-2::-1], second.shape[-2::-1])),
        f"Rotations of the shape {first.shape[:-1]} cannot pair with {second.shape[:-1]}. Give one, or as many.",
        ValueError,
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Rotation:
    """One rotation or an array of them, as a pytree of unit quaternions `quat` [..., 4] with the scalar last.

    Make it with a `from_` method. `a * b` applies `b` first. Indexing and `len` work on the array.
    """

    quat: Array

    @classmethod
    def from_quat(cls, quat: Any, *, scalar_first: bool = False) -> "Rotation":
        """From quaternions (x, y, z, w), or (w, x, y, z), which are normalised. Zero gives NaN."""
        quat = _stack_of("Quaternions", quat, 4)
        return cls(quaternions.normalised(mnp.roll(quat, -1, -1) if scalar_first else quat))

    @classmethod
    def from_matrix(cls, matrix: Any) -> "Rotation":
        """The rotations nearest to matrices [..., 3, 3]. A determinant that is not positive gives NaN."""
        return cls(quaternions.from_matrix(_stack_of("Rotation matrices", matrix, 3, 3)))

    @classmethod
    def from_rotvec(cls, rotvec: Any, degrees: bool = False) -> "Rotation":
        """From vectors along the axis whose length is the angle."""
        rotvec = _stack_of("Rotation vectors", rotvec, 3)
        return cls(quaternions.from_rotvec(mnp.radians(rotvec) if degrees else rotvec))

    @classmethod
    def from_mrp(cls, mrp: Any) -> "Rotation":
        """From modified Rodrigues parameters: vectors along the axis of length tan(angle / 4)."""
        return cls(quaternions.from_mrp(_stack_of("Rodrigues parameters", mrp, 3)))

    @classmethod
    def from_euler(cls, seq: str, angles: Any, degrees: bool = False) -> "Rotation":
        """From an angle about each of up to three axes, which stay fixed ("xyz") or turn with the body ("XYZ")."""
        (axes, intrinsic), angles = quaternions.euler_axes(seq, 1), mnp.asarray(angles)
        if len(axes) == 1 and angles.shape[-1:] != (1,):
            angles = angles[..., None]
        angles = _stack_of(f"The angles about {seq!r}", angles, len(axes))
        return cls(quaternions.from_euler(mnp.radians(angles) if degrees else angles, axes, intrinsic))

    @classmethod
    def identity(cls, num: int | None = None, dtype: Any = float) -> "Rotation":
        """The rotation that moves nothing, or `num` of them."""
        return cls(mnp.broadcast_to(mnp.array([0, 0, 0, 1], dtype), (4,) if num is None else (num, 4)))

    @classmethod
    def random(cls, random_key: Any, num: int | None = None) -> "Rotation":
        """A uniformly distributed rotation, or `num` of them."""
        return cls.from_quat(random.normal(random_key, (4,) if num is None else (num, 4)))

    @classmethod
    def concatenate(cls, rotations: Sequence["Rotation"]) -> "Rotation":
        """Single rotations and arrays of them, joined along the first axis."""
        return cls(mnp.concatenate([mnp.atleast_2d(rotation.quat) for rotation in rotations]))

    @property
    def single(self) -> bool:
        """Whether this is one rotation, and no array of them."""
        return self.quat.ndim == 1

    def _count(self) -> int:
        require(not self.single, "A single rotation has no length and no items. Join some with Rotation.concatenate.")
        return self.quat.shape[0]

    def __len__(self) -> int:
        return self._count()

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, indexer: Any) -> "Rotation":
        self._count()
        return Rotation(self.quat[*(indexer if isinstance(indexer, tuple) else [indexer]), :])

    def __iter__(self) -> Iterator["Rotation"]:
        return map(self.__getitem__, range(len(self)))

    def __mul__(self, other: "Rotation") -> "Rotation":
        if not isinstance(other, Rotation):
            return NotImplemented
        _require_matching(self.quat, other.quat)
        return Rotation.from_quat(quaternions.product(self.quat, other.quat))

    def inv(self) -> "Rotation":
        """The rotations that undo these."""
        return Rotation(quaternions.conjugate(self.quat))

    def apply(self, vectors: Any, inverse: bool = False) -> Array:
        """Vectors [..., 3] after these rotations, or their inverses. Leading axes broadcast."""
        _require_matching(self.quat, vectors := _stack_of("Vectors", vectors, 3))
        return mnp.matvec((self.inv() if inverse else self).as_matrix(), vectors)

    def as_quat(self, canonical: bool = False, scalar_first: bool = False) -> Array:
        """Quaternions. Of the two for each rotation, the `canonical` one has a positive scalar."""
        quat = quaternions.canonical(self.quat) if canonical else self.quat
        return mnp.roll(quat, 1, -1) if scalar_first else quat

    def as_matrix(self) -> Array:
        """Matrices [..., 3, 3]."""
        return quaternions.to_matrix(self.quat)

    def as_rotvec(self, degrees: bool = False) -> Array:
        """Rotation vectors of at most half a turn."""
        rotvec = quaternions.to_rotvec(self.quat)
        return mnp.degrees(rotvec) if degrees else rotvec

    def as_mrp(self) -> Array:
        """Modified Rodrigues parameters of length at most 1."""
        return quaternions.to_mrp(self.quat)

    def as_euler(self, seq: str, degrees: bool = False) -> Array:
        """The angles about three axes, as in `from_euler`. In gimbal lock, the third is zero."""
        angles = quaternions.to_euler(self.quat, *quaternions.euler_axes(seq, 3))
        return mnp.degrees(angles) if degrees else angles

    def magnitude(self) -> Array:
        """The angles, from 0 to pi."""
        return 2 * mnp.arctan2(mnp.linalg.norm(self.quat[..., :3], axis=-1), mnp.abs(self.quat[..., 3]))

    def mean(self, weights: Any = None) -> "Rotation":
        """The rotation whose matrix is nearest to all of these, in weighted least squares."""
        shape = self.quat.shape[:-1] or (1,)
        quat, weights = promote_inexact(self.quat, mnp.ones(shape, self.quat.dtype) if weights is None else weights)
        message = f"The mean needs one rotation or more, and a weight for each of {shape}, not {weights.type}."
        require(weights.size > 0 and weights.shape == shape, message, ValueError)
        fail_where(weights < 0, ValueError, "The weights of a mean must not be negative, unlike {}.", weights)
        quat, weights = quat.reshape(-1, 4), weights.ravel() / weights.sum()
        return Rotation(quaternions.canonical(mnp.linalg.eigh((quat.T * weights) @ quat)[1][:, -1]))


class Slerp:
    """Spherical linear interpolation: a function of time that passes through `rotations` at strictly rising `times`.

    It turns at a constant rate along the shorter arc between neighbours, and continues the outer arcs beyond the ends.
    It is a pytree.
    """

    def __init__(self, times: Any, rotations: Rotation) -> None:
        require(isinstance(rotations, Rotation), "Slerp takes one Rotation. Join a list with Rotation.concatenate.")
        times = as_inexact(mnp.asarray(times))
        require(
            times.ndim == 1 and times.size > 1 and times.shape == rotations.quat.shape[:-1],
            f"Slerp needs two times or more and a rotation for each, not {times.type} and {rotations.quat.shape[:-1]}.",
            ValueError,
        )
        self.times, self.timedelta, self.rotations = times, mnp.diff(times), rotations[:-1]
        message = "The times of a Slerp must rise strictly, but {} is followed by {}. Sort them."
        fail_where(~(self.timedelta > 0), ValueError, message, times[:-1], times[1:])
        self.rotvecs = (self.rotations.inv() * rotations[1:]).as_rotvec()

    @classmethod
    def init(cls, times: Any, rotations: Rotation) -> "Slerp":
        """The constructor, under JAX's name."""
        return cls(times, rotations)

    def __call__(self, times: Any) -> Rotation:
        """The rotation at each of `times`."""
        arc, fraction = locate(*promote_inexact(self.times, mnp.asarray(times)))
        start, turn = gather(self.rotations.quat, [arc], [0]), gather(self.rotvecs, [arc], [0])
        return Rotation(start) * Rotation.from_rotvec(turn * fraction[..., None])


register_attributes(Rotation, ["quat"])
register_attributes(Slerp, ["times", "timedelta", "rotations", "rotvecs"])
