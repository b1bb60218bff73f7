"""A matrix plus a product of two thin ones, which `matmul` multiplies without forming it."""

from collections.abc import Callable
from typing import Any

from murni.core.array import Array, Deferred
from murni.primitives.arithmetic import add
from murni.primitives.elementwise import convert
from murni.primitives.products import dot


class LowRankSum(Deferred):
    """`base + left @ right`, in the type of `base`. All but products and transposes see the whole matrix."""

    def __init__(self, base: Array, left: Array, right: Array) -> None:
        self.base, self.left, self.right = base, left, right
        self.shape, self.dtype, self.ndim = base.shape, base.dtype, 2

    def __jax_array__(self) -> Array:
        whole = add(convert(self.base, self.left.dtype), dot(self.left, self.right, "ir", "rj", "ij"))
        return convert(whole, self.dtype)

    @property
    def T(self) -> "LowRankSum":
        return LowRankSum(self.base.T, self.right.T, self.left.T)

    mT = T

    def product(self, other: Any, is_first: bool, matmul: Callable[..., Array], **options: Any) -> Array:
        if is_first:
            main, rest = matmul(self.base, other, **options), matmul(self.left, matmul(self.right, other))
        else:
            main, rest = matmul(other, self.base, **options), matmul(matmul(other, self.left), self.right)
        return (main + rest).astype(main.dtype)
