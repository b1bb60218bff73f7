"""Accelerators, through PJRT. Only `client.py` knows jaxlib, and it is loaded when a platform needs it."""
