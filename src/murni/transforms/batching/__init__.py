"""Applying a function of one example to many."""
