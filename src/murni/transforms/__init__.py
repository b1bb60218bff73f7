"""Function transformations: interpreters over the primitives, and the functions that users call."""

# Importing these gives the primitives that hold graphs their rules.
from murni.transforms import calls, custom_calls, eager
from murni.transforms.control import cond, scan, while_loop

__all__ = ["calls", "cond", "custom_calls", "eager", "scan", "while_loop"]
