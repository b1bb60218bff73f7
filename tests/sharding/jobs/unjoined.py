"""One of several Slurm tasks that MPI cannot join."""

import os
import sys

if sys.argv[1] == "absent":
    sys.modules["mpi4py"] = None
os.environ["MURNI_DEVICES"] = "2"

import murni
import murni.numpy as jnp

x = murni.jit(jnp.square)(jnp.arange(4.0))
assert x.sum() == 14 and "mpi4py.MPI" not in sys.modules
assert murni.device_put(x, murni.devices()[0]).sum() == 14 and murni.process_count() == 1
for shard in [
    lambda: murni.sharding.data_parallel(x),
    lambda: murni.make_mesh([2], ["x"]),
    lambda: murni.Mesh(murni.devices(), "x"),
    lambda: murni.pmap(abs)(x[:2]),
]:
    try:
        shard()
        print("ran")
    except murni.errors.ProcessError as error:
        print("refused" if "srun started 4 processes" in str(error) else error)
