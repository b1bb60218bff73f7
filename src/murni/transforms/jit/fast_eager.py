"""Speeding up the library's composite functions outside `jit`: large calls compile, and frequent ones are replayed."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import numpy as np

from murni.core import settings
from murni.core.array import Concrete
from murni.core.primitive import context
from murni.core.tracing import EAGER
from murni.transforms.arguments import F, Function
from murni.transforms.jit.jitted import library_jit
from murni.transforms.jit.replay import record

LARGE = 2**17  # Elements. Below this, a composite function costs NumPy much less than one compilation.
FREQUENT = 64  # Calls with one signature. By then NumPy's overhead has cost about as much as a compilation.
_DTYPES = (type, np.dtype)
_SIGNATURES = 512  # How many one function remembers.
_JITTED = 4096  # Pairs of a function and its options that keep their compiled code.


@overload
def fast_eager(function: F, /, *, jit_from: int | None = None) -> F: ...
@overload
def fast_eager(*, jit_from: int) -> Callable[[F], F]: ...
def fast_eager(function: Function | None = None, /, *, jit_from: int | None = None) -> Any:
    """For a pure function of Arrays and static options, which does the same whether or not the Arrays are traced.

    A signature that is called often is replayed, with the bits of its first call: no result depends on earlier calls.

    With `jit_from`, a call runs through `jit` if an array or the option `shape` has that many elements. Arrays, or
    None, then go by position, and hashable options by name. Zero is for a function that holds loops, which would be
    traced again at every call, so it runs through `jit` under transformations too.
    """
    if function is None:
        return functools.partial(fast_eager, jit_from=jit_from)
    known: dict[tuple[Any, ...], Any] = {}  # By signature: the calls so far, then the replay or None.

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if context.trace is not EAGER and jit_from != 0:
            return function(*args, **kwargs)
        if jit_from is not None and (jit_from == 0 or _reaches(jit_from, args, kwargs.get("shape", ()))):
            return _jitted(function, **kwargs)(*args)
        parts, buffers = [settings.current(), *kwargs], []
        for value in (*args, *kwargs.values()) if kwargs else args:
            cls = type(value)
            if cls is Concrete and getattr(value, "unrounded", None) is None:
                parts.append(value.type)
                buffers.append(value.buffer)
            elif cls is int or value is None or (cls is tuple and set(map(type, value)) <= {int}):
                parts.append(value)
            elif cls is bool or cls is str or cls is float or isinstance(value, _DTYPES):
                parts.append((cls, value.hex() if cls is float else value))
            else:
                return function(*args, **kwargs)
        state = known.get(signature := tuple(parts), 0)
        if type(state) is int:
            if len(known) > _SIGNATURES:
                known.clear()
            if state < FREQUENT:
                result = function(*args, **kwargs)
                known[signature] = state + 1
                return result
            # Recording comes before the call, in which the functions within would become frequent too.
            state = known[signature] = record(function, args, kwargs, jit_from or 0)
        return function(*args, **kwargs) if state is None else state(*buffers)

    return call


@functools.lru_cache(_JITTED)
def _jitted(function: Function, /, **options: Any) -> Function:
    return library_jit(functools.partial(function, **options))


def _reaches(size: int, arrays: Sequence[Any], shape: tuple[int, ...]) -> bool:
    return math.prod(shape) >= size or any(x is not None and x.type.size >= size for x in arrays)
