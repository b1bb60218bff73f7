"""Marks a `scan` whose steps were sized to be tasks. No step touches a part of a carry that another one does.

scan(lambda _, n: f(task_number(n)), iota(64))   ->   in parallel, task < 64: f(task)
"""

from murni.core.graph import Graph
from murni.core.primitive import Primitive

task_number_p = Primitive("task_number", lambda number: number, lambda number: number)


def is_a_task(body: Graph) -> bool:
    return any(op.primitive is task_number_p for op in body.ops)
