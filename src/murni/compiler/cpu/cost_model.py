"""Rough costs of operations, in instructions on one vector. They steer choices, and never affect meaning."""

from murni.compiler.cpu.ir.expr import Node

_FREE = ("const", "axis", "lane", "affine", "index", "bitcast", "neg", "load")
_COSTS = {
    "div": 6, "sqrt": 10, "rsqrt": 16, "floordiv": 4, "mod": 5, "max": 2, "min": 2,
    "exp": 16, "expm1": 20, "tanh": 24, "logistic": 24, "log": 30, "log1p": 40, "erf": 40,
    "sin": 45, "cos": 45, "tan": 50, "erfc": 50, "pow": 150, "threefry": 130,
}  # fmt: skip
_COSTS |= dict.fromkeys(("rem", "cbrt", "asin", "acos", "atan", "atan2", "sinh", "cosh", "asinh", "acosh", "atanh"), 80)

ISSUE = 2  # Vector instructions, and also loads, that start in one cycle.
LATENCY = 4  # Cycles until the result of an addition can be added to.
BYTES_PER_CYCLE = 24  # From beyond the private caches.


def of_operation(name: str) -> int:
    return 0 if name in _FREE else _COSTS.get(name, 1)


def of_node(x: Node) -> int:
    return 8 if x.op == "rem" and x.dtype.kind in "iu" else of_operation(x.op)
