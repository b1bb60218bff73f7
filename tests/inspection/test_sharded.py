"""`explain`, `profile`, `debug.nans` and progress on several devices, which need a process of their own."""

import os
import subprocess
import sys

PROGRAM = """\
import murni, numpy as np
import murni.numpy as jnp
from murni.inspection import _peaks, _profile
from murni.sharding import NamedSharding, PartitionSpec as P

def loss(w, x):
    return jnp.mean(jnp.tanh(x @ w))

_peaks._STREAMED_BYTES, _peaks._SECONDS, _profile._MAX_CALLS = 1 << 20, 0, 2
rows = NamedSharding(murni.make_mesh((2,), ("data",)), P("data"))
w, x = jnp.ones((32, 16)), murni.device_put(np.ones((64, 32), np.float32), rows)

for batch in (x, murni.ShapeDtypeStruct(x.shape, x.dtype, sharding=rows)):
    explained = murni.explain(murni.grad(loss), w, batch)
    (found,) = explained.collectives
    assert (found.kind, found.bytes, found.source.line) == ("all-reduce", 32 * 16 * 4, 7), found
    assert found.reason in str(explained) and "on each of 2 devices" in str(explained)
    assert all(explained.lines_for(stage, 7) for stage in explained.stages)

kernels = murni.profile(murni.grad(loss), w, x).kernels
assert sum(k.flops for k in kernels) == explained.flops and any("collective" in k.name for k in kernels)
step = murni.jit(jnp.sin, donate_argnums=0)
assert murni.profile(step, x).kernels[0].flops == 32 * 32 and not x.is_deleted()

def drain(x):
    return murni.lax.scan(lambda x, _: (x - 1, jnp.sqrt(x).sum()), x, length=4, progress=True)[1]

uneven = murni.device_put(np.float32([9, 9, 9, 9, 1.5]), rows)
with murni.debug.nans():
    assert murni.jit(lambda x: (x / x).sum())(uneven) == 5  # The padding of the last block is no NaN.
    for function in (drain, murni.jit(drain), lambda x: jnp.sqrt(x - 2)):
        try:
            function(uneven)
        except FloatingPointError as error:
            print("found", "sqrt(" in str(error), "in step 2 " in str(error))
"""


def test_on_two_devices(tmp_path):
    (script := tmp_path / "sharded.py").write_text(PROGRAM)
    done = subprocess.run(
        [sys.executable, script], env=os.environ | {"MURNI_DEVICES": "2"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    found = [line for line in done.stdout.splitlines() if line.startswith("found")]
    assert found == ["found True True", "found True True", "found True False"]
    assert done.stderr.count("| 4/4") == 2
