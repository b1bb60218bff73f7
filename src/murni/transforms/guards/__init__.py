"""Keeping a trace from going stale: finding what a function reads from outside, and noticing when that changes."""
