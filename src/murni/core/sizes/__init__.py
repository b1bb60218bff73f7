"""Symbolic sizes: those that `jit(shapes=)` names, and lengths that depend on data.

Code that may meet one uses the functions here in place of `operator.index`, `min`, `max` and `len(range(...))`.
"""

from murni.core.sizes.arithmetic import (
    Condition,
    Size,
    agree,
    as_size,
    count_steps,
    depends_on_data,
    equal,
    estimate,
    following_the_call,
    greater,
    happen_to_equal,
    is_symbolic,
    lesser,
    maximum,
    minimum,
    surely,
    take_at_most,
    usually_equal,
)

__all__ = [
    "Condition",
    "Size",
    "agree",
    "as_size",
    "count_steps",
    "depends_on_data",
    "equal",
    "estimate",
    "following_the_call",
    "greater",
    "happen_to_equal",
    "is_symbolic",
    "lesser",
    "maximum",
    "minimum",
    "surely",
    "take_at_most",
    "usually_equal",
]
