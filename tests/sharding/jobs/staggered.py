"""A correct job, in which one process has more to do by itself after the other has ended."""

import os
import sys
import time

import numpy as np

import murni

total = float(murni.sharding.data_parallel(np.ones(4, np.float32)).sum())
if murni.process_index() == 1:
    sys.exit(0)
if (child := os.fork()) == 0:  # Its way of leaving is no fault of the job.
    os._exit(0)
os.waitpid(child, 0)
time.sleep(0.5)
print(murni.jit(abs)(total), "alone")
