"""Function transformations: interpreters over the primitives, and the functions that users call."""

# Importing these gives the primitives that hold graphs their rules.
from murni.transforms import lengths
from murni.transforms.control import calls, cond, eager, scan, while_loop
from murni.transforms.custom import custom_calls, padding

__all__ = ["calls", "cond", "custom_calls", "eager", "lengths", "padding", "scan", "while_loop"]
