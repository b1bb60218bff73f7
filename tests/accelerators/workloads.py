"""The twelve workloads with their arguments split over every device, against Murni's own CPU compiler.

murni run [-n 2] --jax workloads.py [NAME ...]
"""

import runpy
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import murni
from murni import compiler

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
TOLERANCE = runpy.run_path(str(BENCHMARKS / "race.py"))["TOLERANCE"]


def split(x):
    """Along its first axis, whatever that means, unless it is short."""
    spec = PartitionSpec("all") if x.ndim and len(x) >= 8 else PartitionSpec()
    return jax.device_put(x, NamedSharding(jax.make_mesh((jax.device_count(),), ("all",)), spec))


def is_right(workload):
    step, arguments = workload()
    leaves, structure = jax.tree.flatten(arguments)
    graph = murni.make_jaxpr(lambda *leaves: step(*structure.unflatten(leaves)))(*leaves).graph
    expected = compiler.executable(graph).run([x.buffer for x in leaves])
    found = jax.tree.leaves(jax.jit(step)(*jax.tree.map(split, arguments)))
    errors = [np.linalg.norm(np.asarray(a) - b) - 1e-6 for a, b in zip(found, expected, strict=True)]
    return all(
        error <= TOLERANCE.get(workload.__name__, 2e-3) * np.linalg.norm(b) for error, b in zip(errors, expected)
    )


def main():
    workloads = runpy.run_path(str(BENCHMARKS / "open_set.py"))["WORKLOADS"]
    chosen = [workload for workload in workloads if workload.__name__ in sys.argv[1:]] or workloads
    wrong = [workload.__name__ for workload in chosen if not is_right(workload)]
    print(f"{len(chosen) - len(wrong)} of {len(chosen)} right on {jax.device_count()} devices", *wrong)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
