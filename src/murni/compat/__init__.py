"""Running JAX programs unchanged: after `install()`, `import jax` gives Murni."""

from murni.compat._alias import install

__all__ = ["install"]
