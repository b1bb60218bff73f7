"""Derivatives: forward mode, partial evaluation and transposition, and the functions that users call."""
