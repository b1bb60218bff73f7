"""Geometry in space."""

from murni.scipy.spatial import transform

__all__ = ["transform"]
