"""`jax.jit` with JAX's further options, and its ahead-of-time stages."""

import functools
import logging
import sys
import time
import weakref
from collections.abc import Sequence
from typing import Any

from murni import compiler
from murni._stablehlo import to_stablehlo
from murni.compat._config import config, warn
from murni.compat._jaxprs import trace_closed
from murni.compat._memories import get_backend, without_formats
from murni.core import tree
from murni.core.array import Concrete
from murni.core.devices import local_devices, platform
from murni.core.skeleton import split
from murni.transforms import jit as native
from murni.transforms import placing
from murni.transforms.arguments import Function, Selection, name_of, with_attributes
from murni.transforms.nans.watching import is_transforming
from murni.transforms.shapes import abstract_split, describe

__all__ = ["Compiled", "Lowered", "Traced", "Wrapped"]

_live: "weakref.WeakSet[Wrapped]" = weakref.WeakSet()


class Wrapped(native.Jitted):
    """What `jax.jit` gives."""

    def __init__(self, function: Function, static: Selection, donated: Selection) -> None:
        super().__init__(function, static, donated)
        _live.add(self)

    def _trace(self, request: Any, failures: Sequence[Any]) -> Any:
        start = time.perf_counter()
        traced = super()._trace(request, failures)
        if (watched := sys.modules.get("jax._src.compiler")) and not is_transforming():
            watched.backend_compile_and_load(get_backend())
        if config.read("jax_log_compiles"):
            message = "Finished tracing jit(%s) for compilation in %.6f sec"
            logging.getLogger("jax").warning(message, name_of(self.__wrapped__), time.perf_counter() - start)
        return traced

    def __reduce__(self) -> tuple[Any, ...] | str:
        reduced = super().__reduce__()
        return reduced if isinstance(reduced, str) else (Wrapped, *reduced[1:])

    def _cache_size(self) -> int:
        return len(self._traces.variants)

    def trace(self, /, *args: Any, **kwargs: Any) -> "Traced":
        return Traced(self, args, kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> "Lowered":
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).out_info


class Traced:
    """A jitted function, traced for one signature."""

    def __init__(self, jitted: Wrapped, args: Any, kwargs: Any) -> None:
        self.static, self.donated = jitted._static, jitted._donated
        self.jaxpr, self.results = trace_closed(jitted.__wrapped__, self.static, args, kwargs)
        self.out_info = self.results.fill(map(describe, self.jaxpr.jaxpr.graph.output_types))
        self.jitted, self.args, self.kwargs = jitted, args, kwargs

    def lower(self) -> "Lowered":
        return Lowered(self)


class Lowered:
    def __init__(self, traced: Traced) -> None:
        self._traced, self.out_info = traced, traced.out_info

    def as_text(self, dialect: str | None = None, *, debug_info: bool = False) -> str:
        """Murni's graph, or the dialect "stablehlo"."""
        traced = self._traced
        if dialect == "stablehlo":
            return to_stablehlo(traced.jitted, *traced.args, **traced.kwargs)
        if dialect is not None:
            raise NotImplementedError(
                f"Murni cannot print the dialect {dialect!r}. Ask for 'stablehlo', or leave it out for its own graph."
            )
        return repr(traced.jaxpr)

    def cost_analysis(self) -> None:
        """None, by which JAX too says that a back end has no estimate."""

    def compile(self, compiler_options: Any = None) -> "Compiled":
        _warn_of_options(compiler_options)
        return Compiled(self._traced)


class Compiled:
    """Native code for one signature. It is called without the static arguments."""

    def __init__(self, traced: Traced) -> None:
        self._traced, self.out_info = traced, traced.out_info
        marks = traced.static.map(lambda _: False, lambda _: True, traced.args, traced.kwargs)
        args = tuple(x for x, dynamic in zip(traced.args, marks[0]) if dynamic)
        kwargs = {name: x for name, x in traced.kwargs.items() if marks[1][name]}
        types, self._arguments = abstract_split((args, kwargs))
        self._types = [type.strong for type in types]
        graph = traced.jaxpr.jaxpr.graph
        if traced.jaxpr.consts:
            raise TypeError("A function that closes over a traced value cannot be compiled ahead of time. Pass it in.")
        given = traced.donated.map(lambda _: True, lambda _: False, traced.args, traced.kwargs)
        flags = (
            tuple(flag for flag, dynamic in zip(given[0], marks[0]) if dynamic),
            {name: given[1][name] for name in kwargs},
        )
        donated = tuple(self._arguments.at_arrays(tree.broadcast_prefix(flags, (args, kwargs))))
        self._donates = any(donated)
        self._donated = donated if self._donates else ()
        if platform().on_host:
            self._executable = compiler.executable(graph, self._donated)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arrays, arguments = split((args, kwargs))
        types = [array.type.strong for array in arrays]
        if (arguments, types) != (self._arguments, self._types):
            raise TypeError(
                f"This function was compiled for the (args, kwargs) {self._arguments.fill(self._types)}, but got "
                f"{arguments.fill(types)}. Lower it again for these, and leave static arguments out of the call."
            )
        if not all(isinstance(array, Concrete) for array in arrays):
            raise TypeError("A compiled function cannot be transformed. Transform the jitted function instead.")
        graph = self._traced.jaxpr.jaxpr.graph
        if placing.needs_devices(graph, arrays):
            return self._traced.results.fill(placing.call(graph, arrays, self._donated)(arrays))
        if self._donates:
            buffers = self._executable.run_donating(arrays)
        else:
            buffers = self._executable.run(tuple([array.buffer for array in arrays]))
        return self._traced.results.fill(map(Concrete, buffers, graph.output_types))

    def as_text(self) -> str:
        return repr(self._traced.jaxpr)

    cost_analysis = memory_analysis = Lowered.cost_analysis


def _warn_of_options(compiler_options: Any) -> None:
    if compiler_options:
        warn(f"Murni does not use XLA, so {sorted(compiler_options)} have no effect.")


def jit(
    fun: Function | None = None,
    /,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    device: Any = None,
    backend: str | None = None,
    compiler_options: Any = None,
    **options: Any,
) -> Any:
    """`murni.jit`, which also takes JAX's options for placing arrays, and has `lower`, `trace` and `eval_shape`."""
    if backend is not None:  # In a job, asking for devices waits for the other processes.
        local_devices(backend=backend)
    _warn_of_options(compiler_options)
    in_shardings, out_shardings = without_formats((in_shardings, out_shardings))
    options |= {"in_shardings": in_shardings, "out_shardings": device if out_shardings is None else out_shardings}
    if fun is None:
        return functools.partial(jit, **options)
    plain = native.jit(fun, **options)
    return with_attributes(Wrapped(plain.__wrapped__, plain._static, plain._donated), fun)


def clear_caches() -> None:
    for jitted in list(_live):
        jitted.clear_cache()
