"""Checkpoints: any pytree as a safetensors file with checksums, saved atomically, and with no pickle."""

from murni.store._checkpoints import LoadReport, load, load_partial, save
from murni.store._format import CheckpointError

__all__ = ["CheckpointError", "LoadReport", "load", "load_partial", "save"]
