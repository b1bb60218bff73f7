"""Clustering."""

from murni.scipy.cluster import vq

__all__ = ["vq"]
