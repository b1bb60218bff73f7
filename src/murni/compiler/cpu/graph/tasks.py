"""Marks a `scan` whose steps were sized to be tasks. No step touches a part of a carry that another one does.

scan(lambda _, n: f(task_number(n)), iota(64))   ->   in parallel, task < 64: f(task)
"""

from murni.core.primitive import Primitive

task_number_p = Primitive("task_number", lambda number: number, lambda number: number)
