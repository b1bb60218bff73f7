"""`record.py PROGRAM OUT`: call each public function of PROGRAM, and pickle the leaves of what it returns."""

import inspect
import pickle
import runpy
import sys
import traceback
from pathlib import Path

import jax
import numpy as np

program, out = sys.argv[1:]
results = {}
for name, function in runpy.run_path(program, run_name="program").items():
    if inspect.isfunction(function) and function.__module__ == "program" and not name.startswith("_"):
        try:
            results[name] = [np.asarray(leaf) for leaf in jax.tree.leaves(function())]
        except Exception:
            results[name] = traceback.format_exc()
Path(out).write_bytes(pickle.dumps((type(jax.numpy.zeros(1)).__module__, results)))
