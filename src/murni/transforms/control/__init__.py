"""Structured control flow: the public functions, and the rules of their primitives."""
