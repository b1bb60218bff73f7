"""Batches for a training loop. A batch depends only on its step number, so a run can resume anywhere."""

from murni.data._batches import Batches
from murni.data._ragged import Buckets, pad

__all__ = ["Batches", "Buckets", "pad"]
