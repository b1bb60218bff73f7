"""`jit`: from a Python function to compiled code, and the calls of that code."""
