"""From symbolic sizes to static ones. Each gets a capacity and a run-time length, and padding is masked.

Along a padded axis the real elements come first, and the rest may hold anything:

    x: float32[n]; sum(exp(x))   ->   n: int32, x: float32[64]; sum(select(iota < n, exp(x), 0))

The result is an ordinary graph, for any device. On a CPU, `cpu/lower/trimming.py` then spares the work on padding.
"""

from murni.compiler.padding import collectives, control, host, moving, reducing  # noqa: F401 (they register their rules)
from murni.compiler.padding.padder import Padder, rule
from murni.compiler.padding.programs import capacity_of, padded, with_lengths, without_lengths

__all__ = ["Padder", "capacity_of", "padded", "rule", "with_lengths", "without_lengths"]
