"""Function transformations: interpreters over the primitives, and the functions that users call."""

# Importing these gives the primitives that hold graphs their rules.
from murni.transforms import eager_calls, lengths
from murni.transforms.control import calls, cond, eager, scan, while_loop
from murni.transforms.custom import custom_calls, padding, replaying

__all__ = [
    "calls",
    "cond",
    "custom_calls",
    "eager",
    "eager_calls",
    "lengths",
    "padding",
    "replaying",
    "scan",
    "while_loop",
]
