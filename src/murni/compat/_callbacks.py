"""Callbacks whose failures look as they do in JAX."""

import functools
from typing import Any

import murni
from murni.compat._sharding import check_placements
from murni.transforms.arguments import Function


class JaxRuntimeError(RuntimeError):
    """A callback failed. Its own exception is the cause."""


def _reporting(caller: Function) -> Function:
    @functools.wraps(caller)
    def call(callback: Function, result_shape_dtypes: Any, *args: Any, sharding: Any = None, **kwargs: Any) -> Any:
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return callback(*args, **kwargs)
            except Exception as error:
                raise JaxRuntimeError(f"A callback raised {type(error).__name__}: {error}") from error

        check_placements(sharding, "A callback's sharding")
        return caller(guarded if callable(callback) else callback, result_shape_dtypes, *args, **kwargs)

    return call


pure_callback, io_callback = _reporting(murni.pure_callback), _reporting(murni.io_callback)
