"""Library functions that compile themselves outside `jit`, when there is enough work to repay it.

Each is a kernel `function(*arrays, **options)`, whose options are static and hashable. An array may be None.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from murni.core.array import Array
from murni.core.primitive import context
from murni.core.tracing import EAGER
from murni.transforms.jit.jitted import library_jit

LARGE = 2**17  # Elements. Below this, a composite function costs NumPy much less than one compilation.
FREQUENT = 64  # Calls with one signature. By then NumPy's overhead has cost about as much as a compilation.
_REMEMBERED = 512

Kernel = Callable[..., Any]


def always_compiled(function: Kernel) -> Kernel:
    """Runs a kernel through `jit`. For those that hold loops, which would be traced again at every call."""

    @functools.lru_cache(_REMEMBERED)
    def specialised(**options: Any) -> Kernel:
        return library_jit(functools.partial(function, **options))

    return functools.wraps(function)(lambda *arrays, **options: specialised(**options)(*arrays))


def _is_large(*arrays: Array | None, shape: tuple[int, ...] = (), **_: Any) -> bool:
    return math.prod(shape) >= LARGE or any(x is not None and x.type.size >= LARGE for x in arrays)


def _compiled_if(function: Kernel, repays: Callable[..., bool]) -> Kernel:
    compiled = always_compiled(function)

    @functools.wraps(function)
    def call(*arrays: Array | None, **options: Any) -> Any:
        chosen = compiled if context.trace is EAGER and repays(*arrays, **options) else function
        return chosen(*arrays, **options)

    return call


def compiled_when_large(function: Kernel) -> Kernel:
    """Runs a kernel through `jit` if no transformation is in progress, and an array or the option `shape` is large."""
    return _compiled_if(function, _is_large)


def compiled_when_large_or_frequent(function: Kernel) -> Kernel:
    """Also compiles a kernel that is called often. Only for exact ones: no result may depend on earlier calls."""

    @functools.lru_cache(_REMEMBERED)
    def calls(*types: Any, **options: Any) -> Iterator[int]:
        return itertools.count()

    def repays(*arrays: Array, **options: Any) -> bool:
        return next(calls(*[x.type for x in arrays], **options)) >= FREQUENT or _is_large(*arrays, **options)

    return _compiled_if(function, repays)
