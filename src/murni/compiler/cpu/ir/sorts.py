"""The methods of sorting, as far as the stages before LLVM need to know them."""

import numpy as np

from murni.compiler.cpu.ir.nest import Routine
from murni.core.primitive import Primitive

DIGIT_BITS = 8  # Of the radix sort.

# Sorts rows whose length is a power of two, of which all but the first `used` elements are padding.
network_p = Primitive("network", lambda keys, used: keys, lambda keys, used: np.sort(keys))


def selects_few(length: int, count: int) -> bool:
    """Whether keeping the `count` least in order as a row goes by is quicker than sorting it."""
    return count * count <= min(length // 4, 1 << 16)


def scratch_bytes(step: Routine) -> int:
    """Two copies of a row's keys and positions, and a count for each digit."""
    keys = step.types[0]
    return 2 * (keys.shape[-1] + 1) * (keys.dtype.itemsize + 4) + (4 << DIGIT_BITS) + 64
