#!/usr/bin/env python3
"""What index checks cost in the open set's workloads.

Both forms of a step are called in turn in one process, and the median ratio of neighbouring calls counts. That shows a
few percent on a machine where two runs of `race.py`, one with --strict, differ by more.
"""

import argparse
import statistics
import time

from measuring import import_jax, seconds_of


def cost(jax, workload, seconds):
    """A step's time with checks, as a multiple of its time without."""
    import murni

    step, args = workload()
    compiled, ratios = jax.jit(step), []

    def timed(strict):
        with murni.config.strict(strict):
            return seconds_of(lambda: compiled(*args))

    timed(False), timed(True)
    end = time.perf_counter() + seconds
    while len(ratios) < 10 or time.perf_counter() < end:
        times = [timed(strict) for strict in (False, True, True, False)]
        ratios.append((times[1] + times[2]) / (times[0] + times[3]))
    return statistics.median(ratios)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=3, help="for each workload")
    seconds, jax, costs = parser.parse_args().seconds, import_jax("murni"), []
    from open_set import WORKLOADS

    for workload in WORKLOADS:
        costs.append(cost(jax, workload, seconds))
        print(f"{workload.__name__:20} {costs[-1] - 1:+7.1%}", flush=True)
    print(f"geometric mean {statistics.geometric_mean(costs) - 1:+.1%}, worst {max(costs) - 1:+.1%}")


if __name__ == "__main__":
    main()
