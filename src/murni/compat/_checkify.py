"""The further names of `jax._src.checkify`, which flax uses in its annotations."""

from typing import TypeVar

from murni.checkify import JaxRuntimeError as JaxException

__all__ = ["JaxException", "Out"]

Out = TypeVar("Out")
