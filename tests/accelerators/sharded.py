"""Random programs, and a sample of the table, with their arguments split at random over every device of the job.

murni run [-n 2] sharded.py [FIRST:LAST]
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))

from compiler.test_random_programs import assert_close, eagerly
from programs import Program
from sharding.layouts import random_sharding
from table import families
from test_table import assert_same, flat_function

import murni
from murni.core.array import as_array

CASES = [case for cases in families().values() for case in cases if "jit" not in case.skip]
STRIDE = 37  # Spreads a short run of seeds over all the families.


def check(seed):
    rng, count = np.random.default_rng(seed), murni.device_count()
    shape = (2, count // 2) if count % 2 == 0 and seed % 2 else (1, count)
    mesh = murni.make_mesh(shape, ("a", "b"), devices=list(rng.permutation(murni.devices())))

    def split(arrays):
        return [murni.device_put(x, random_sharding(mesh, x.ndim, rng)) for x in arrays]

    program, case = Program(seed, large=seed % 7 == 0), CASES[seed * STRIDE % len(CASES)]
    compiled = murni.jit(program, donate_argnums=[(), (0, 1, 2)][seed % 3 == 0])
    assert_close(compiled(*split(program.arguments())), eagerly(program, *program.arguments()), program)
    function, data = flat_function(murni, case)
    arrays = [as_array(x) for x in data]
    assert_same(murni.jit(function)(*split(arrays)), eagerly(function, *arrays), case.tolerance, case.name)


def main():
    seeds, wrong = range(*map(int, (sys.argv[1:] or ["0:150"])[0].split(":"))), 0
    for seed in seeds:
        try:
            check(seed)
        except AssertionError as error:
            wrong += 1
            print(f"seed {seed}: {error}")
    print(f"{len(seeds) - wrong} of {len(seeds)} right on {murni.device_count()} devices")
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
