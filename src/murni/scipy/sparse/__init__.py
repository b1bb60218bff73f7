"""Solvers for linear maps that are given as functions."""

from murni.scipy.sparse import linalg

__all__ = ["linalg"]
