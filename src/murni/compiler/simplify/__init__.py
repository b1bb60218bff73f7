"""Rewrites of the graph IR that suit every device."""
