"""Save three steps with a CheckpointManager and restore the last."""

import json
import tempfile

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

state = {"w": jax.random.normal(jax.random.key(0), (64, 32)), "half": jnp.ones(4, jnp.bfloat16), "step": 0}
with tempfile.TemporaryDirectory() as folder:
    with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
        for step in range(3):
            state = state | {"w": state["w"] * 1.5, "step": step}
            manager.save(step, args=ocp.args.StandardSave(state))
        manager.wait_until_finished()
        target = jax.tree.map(ocp.utils.to_shape_dtype_struct, state)
        back = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(target))
assert isinstance(back["w"], jax.Array) and back["half"].dtype == jnp.bfloat16
print(json.dumps({"w": float(jnp.abs(back["w"]).sum()), "step": float(back["step"])}))
