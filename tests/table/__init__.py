"""The table of functions that are tested against JAX. Each module here lists the `CASES` of one family."""

import importlib
import pkgutil
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Case:
    name: str
    args: tuple
    kwargs: dict = field(default_factory=dict)
    via: object = None
    tolerance: float = 2e-5
    skip: tuple = ()


def case(name, *args, via=None, tolerance=2e-5, skip=(), **kwargs):
    """One call of `name`, such as "numpy.sum", in both libraries.

    NumPy arrays among the arguments, also inside lists and tuples, are traced; all else is static.
    `via(function, library, *args, **kwargs)` makes the call, where it needs more of `library` (jax or murni) or
    its result needs a canonical form. `skip` names what JAX cannot do either: "jit", "vmap" or "grad".
    """
    return Case(name, args, kwargs, via, tolerance, (skip,) if isinstance(skip, str) else skip)


def floats(*shape, low=-2.0, high=2.0, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).uniform(low, high, shape), dtype)


def ints(*shape, low=0, high=10, seed=0, dtype=np.int32):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), dtype)


def bools(*shape, seed=0):
    return np.asarray(ints(*shape, high=2, seed=seed), bool)


def complexes(*shape, seed=0):
    return np.asarray(floats(*shape, seed=seed) + 1j * floats(*shape, seed=seed + 1000), np.complex64)


def families():
    """The cases of each module."""
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").CASES for name in names}
