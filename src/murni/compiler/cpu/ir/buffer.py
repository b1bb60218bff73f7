"""The memory that nests read and write."""

from dataclasses import dataclass

from murni.core.dtypes import DType
from murni.core.source import Source
from murni.core.types import ArrayType


@dataclass(eq=False, repr=False)
class Buffer:
    """A flat run of elements. Without a `slot` or `contents` it lives in the arena."""

    dtype: DType
    size: int
    name: str
    slot: int | None = None  # Its place among the arrays that the caller passes.
    contents: bytes | None = None  # For a small constant.
    origin: tuple[ArrayType, Source | None] | None = None  # For reports: the array that it was made for, and where.
    bounds: tuple[int, int] | None = None  # On its elements, if they are indices that the compiler has computed.
    is_short: bool = False  # The caller's array may end before `size`, so every guard of a load counts.
    is_cold: bool = False  # No core's own cache will hold it when a sum comes to read it.

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def temporary(self) -> bool:
        return self.slot is None and self.contents is None

    def __repr__(self) -> str:
        return self.name
