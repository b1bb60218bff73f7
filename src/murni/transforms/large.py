"""Library functions that compile themselves outside `jit`, when their work is large enough to repay it."""

import functools
import math
from collections.abc import Callable
from typing import Any

from murni.core import settings
from murni.core.array import Array
from murni.core.primitive import context
from murni.core.static import Static
from murni.core.tracing import EAGER
from murni.transforms.jit import jit

LARGE = 2**17  # Elements. Below this, a composite function costs NumPy much less than one compilation.

Kernel = Callable[..., Any]


def compiled_when_large(function: Kernel) -> Kernel:
    """Runs `function(*arrays, **options)` through `jit` if no transformation is in progress and the work is large.

    The options are static. The work is the size of the largest array, or of the option `shape`.
    """
    compiled = always_compiled(function)

    @functools.wraps(function)
    def call(*arrays: Array | None, **options: Any) -> Any:
        if context.trace is EAGER and not settings.current().disable_jit:
            work = max([math.prod(options.get("shape", ())), *(x.type.size for x in arrays if x is not None)])
            if work >= LARGE:
                return compiled(*arrays, **options)
        return function(*arrays, **options)

    return call


def always_compiled(function: Kernel) -> Kernel:
    """Runs `function(*arrays, **options)` through `jit`, with static options. For functions that hold loops."""

    @functools.wraps(function)
    def with_options(options: Static, *arrays: Any) -> Any:
        return function(*arrays, **options.value)

    jitted = jit(with_options)
    return functools.wraps(function)(lambda *arrays, **options: jitted(Static(options), *arrays))
