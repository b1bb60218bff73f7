"""Check each workload with the first axis of every argument split over three devices, against one device."""

import os
import sys
import time

os.environ.setdefault("MURNI_DEVICES", "3")

import numpy as np

import murni
import murni.compat

murni.compat.install()

from open_set import WORKLOADS  # noqa: E402
from race import TOLERANCE  # noqa: E402

wrong = False
for workload in (workload for workload in WORKLOADS if workload.__name__ in sys.argv or len(sys.argv) == 1):
    (step, arguments), began = workload(), time.perf_counter()
    compiled, tolerance = murni.jit(step), TOLERANCE.get(workload.__name__, 2e-3)
    results = (murni.device_get(compiled(*own)) for own in (murni.sharding.data_parallel(arguments), arguments))
    agrees = all(
        np.linalg.norm(found - expected) <= tolerance * np.linalg.norm(expected) + 1e-6
        for found, expected in zip(*map(murni.tree.leaves, results), strict=True)
    )
    wrong |= not agrees
    print(
        f"{workload.__name__:14} {'agrees' if agrees else 'DIFFERS'} ({time.perf_counter() - began:.1f} s)", flush=True
    )
sys.exit(wrong)
