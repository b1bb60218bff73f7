"""The `murni` command."""

from murni.cli._main import main

__all__ = ["main"]
