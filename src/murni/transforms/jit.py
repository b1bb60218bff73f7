"""`jit`: tracing a function once for each signature, and running it as native code."""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

from murni import compiler
from murni.core import dtypes, settings, tree
from murni.core.array import Array, Concrete, as_array, scalar
from murni.core.errors import without_internal_frames
from murni.core.graph import Graph
from murni.core.lists import drop, keep, merge
from murni.core.placed import Placed
from murni.core.primitive import context
from murni.core.skeleton import FlatFunction, Skeleton, split_leaves
from murni.core.staging import stage
from murni.core.tracing import EAGER
from murni.primitives.axes import named_axes
from murni.primitives.control import call_p
from murni.transforms import closures, key_reuse, placing, recompilation
from murni.transforms.arguments import Function, Selection, argument_paths, name_of, require_parameters
from murni.transforms.dispatch import MISS, FastCall, fast_call

_FAST_PATHS = 4  # How many recent signatures are tried before the arguments are flattened.
_TRACES = 2048  # How many signatures one function remembers.


class _Trace:
    """What one signature traced to."""

    def __init__(self, graph: Graph, results: Skeleton, bindings: list[closures.Binding]) -> None:
        self.graph, self.results, self.bindings = graph, results, bindings
        self.calls: collections.Counter[Any] = collections.Counter()  # By what runs them, as `fast` is.
        self.captured: list[Array] = []  # Arrays on devices that the function closes over.
        self.fast: dict[Any, FastCall] = {}


class Jitted:
    """A function that is compiled for the shapes, dtypes and static values of its arguments."""

    __wrapped__: Function

    def __init__(self, function: Function, static: Selection, donated: Selection) -> None:
        functools.update_wrapper(self, function, updated=())
        self._static, self._donated = static, donated
        self._history = recompilation.History()
        self._traces: dict[Any, _Trace] = {}
        self._recent: tuple[tuple[settings.Settings, FastCall], ...] = ()

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<jitted {name_of(self.__wrapped__)}>"

    def __reduce__(self) -> tuple[Any, ...] | str:
        named = getattr(self, "__qualname__", "<")
        module = vars(sys.modules.get(self.__module__, sys))
        return named if module.get(named) is self else (Jitted, (self.__wrapped__, self._static, self._donated))

    def clear_cache(self) -> None:
        self._traces, self._recent = {}, ()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            current = settings.current()
            if current.disable_jit:
                return self.__wrapped__(*args, **kwargs)
            if self._static.any:
                args, kwargs = self._static.hide(args, kwargs)
            if context.trace is EAGER:
                for traced_with, fast in self._recent:
                    if traced_with == current and (result := fast(args, kwargs)) is not MISS:
                        return result
            return self._call(args, kwargs, current)
        except Exception as error:
            without_internal_frames(error)
            raise

    def _call(self, args: tuple[Any, ...], kwargs: dict[str, Any], current: settings.Settings) -> Any:
        leaves, arguments = split_leaves((args, kwargs))
        arrays = as_arguments(leaves)
        signature = (arguments, tuple([array.type for array in arrays]), current, named_axes())
        trace = self._traces.get(signature)
        if trace is not None and all(binding.holds() for binding in trace.bindings):
            captured = trace.captured
        else:
            self._history.note(self.__wrapped__, arguments, signature[1], trace.bindings if trace else ())
            trace, captured = self._trace(arguments, signature[1])
            # A trace that holds another transformation's values is good for one call only.
            if all(type(x) is Placed for x in captured):
                trace.captured = [Placed(list(x.shards), x.type, x.sharding) for x in captured]
                self._recent = ()
                self._traces[signature] = trace
                if len(self._traces) > _TRACES:
                    self._traces.pop(next(iter(self._traces)), None)
        graph = trace.graph
        if context.trace is not EAGER or not all(isinstance(array, Concrete) for array in (*captured, *arrays)):
            key_reuse.note_call(graph, [*captured, *arrays])
            return trace.results.fill(call_p.bind(*captured, *arrays, body=graph, name=name_of(self.__wrapped__)))
        donated = self._donated_arrays(arguments, args, kwargs)

        def remember(runner: Any, run: Any, on_devices: bool) -> None:
            trace.calls[runner] += 1
            if trace.calls[runner] == 2:  # A function that is called once does not repay generating code.
                described = arguments, leaves, signature[1], trace.bindings
                trace.fast[runner] = fast_call(
                    *described, run, bool(donated), trace.results, graph.output_types, on_devices
                )
            if (fast := trace.fast.get(runner)) and (current, fast) not in self._recent:
                self._recent = ((current, fast), *self._recent[: _FAST_PATHS - 1])

        if placing.needs_devices(graph, everything := [*captured, *arrays]):
            call = placing.call(graph, everything, donated and (False,) * len(captured) + donated)
            remember(call, functools.partial(_with_captured, call, trace.captured) if captured else call, True)
            return trace.results.fill(call(everything))
        executable = compiler.executable(graph, donated)
        remember(executable, executable.run_donating if donated else executable.run, False)
        buffers = executable.run_donating(arrays) if donated else executable.run([x.buffer for x in arrays], arrays)
        return trace.results.fill(map(Concrete, buffers, graph.output_types))

    def _trace(self, arguments: Skeleton, types: Sequence[Any]) -> tuple[_Trace, list[Array]]:
        function = self.__wrapped__
        flat = FlatFunction(self._static.call(function), arguments)
        graph, captured = stage(flat, types, f"jit({name_of(function)})", lambda: argument_paths(function, arguments))
        given = closures.callables_in(arguments.structure, [static.value for _, static in arguments.statics])
        return _Trace(graph, flat.out, closures.bindings(function, *given)), captured

    def _donated_arrays(self, arguments: Skeleton, args: Any, kwargs: Any) -> tuple[bool, ...]:
        if not self._donated:
            return ()
        flags = self._donated.map(lambda _: True, lambda _: False, args, kwargs)
        return tuple(arguments.at_arrays(tree.broadcast_prefix(flags, (args, kwargs))))


def _with_captured(call: placing.Call, captured: Sequence[Array], arrays: Sequence[Array]) -> list[Array]:
    return call([*captured, *arrays])


def as_arguments(leaves: Sequence[Any]) -> list[Array]:
    """Beside a 64-bit array, a Python float keeps all its digits; it is still weak, so it widens nothing."""
    arrays = [as_array(leaf) for leaf in leaves]
    if any(type(leaf) is float for leaf in leaves) and any(dtypes.real_part(x.dtype) == dtypes.float64 for x in arrays):
        return [scalar(leaf, dtypes.float64, True) if type(leaf) is float else x for leaf, x in zip(leaves, arrays)]
    return arrays


def jit(
    fun: Function | None = None,
    /,
    *,
    in_shardings: Any = None,
    out_shardings: Any = None,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Sequence[str] | None = None,
    donate_argnums: int | Sequence[int] | None = None,
    donate_argnames: str | Sequence[str] | None = None,
    inline: bool = False,
    keep_unused: bool = False,
) -> Any:
    """Compile `fun`. Without `fun`, a decorator with these options.

    Static arguments, and all leaves that are no arrays or numbers, stay Python values: each new one compiles again.
    The memory of donated arguments may be reused for results, and they cannot be used afterwards.
    It runs on the devices that hold its arguments. `in_shardings`, a prefix of the positional arguments that are not
    static, and `out_shardings` lay those out anew; None leaves a layout to the compiler.
    `inline` and `keep_unused` need no action: inner calls are always inlined, and every argument is passed.
    """
    if fun is None:
        options: dict[str, Any] = {"static_argnums": static_argnums, "static_argnames": static_argnames}
        options |= {"in_shardings": in_shardings, "out_shardings": out_shardings}
        return functools.partial(jit, **options, donate_argnums=donate_argnums, donate_argnames=donate_argnames)
    if not callable(fun):
        raise TypeError(f"jit needs a function, but got {fun!r:.80}. Pass it without calling it.")
    static, donated = Selection(fun, static_argnums, static_argnames), Selection(fun, donate_argnums, donate_argnames)
    require_parameters(fun, static_argnums, static_argnames)
    require_parameters(fun, donate_argnums, donate_argnames)
    if in_shardings is not None or out_shardings is not None:
        fun = _laid_out(fun, static, tuple(in_shardings) if type(in_shardings) is list else in_shardings, out_shardings)
    return Jitted(fun, static, donated)


def _laid_out(function: Function, static: Selection, inputs: Any, outputs: Any) -> Function:
    @functools.wraps(function, updated=())
    def constrained(*args: Any, **kwargs: Any) -> Any:
        traced = static.map(lambda _: False, lambda _: True, args, {})[0]
        placed = placing.place_tree(tuple(keep(args, traced)), inputs, "in_shardings")
        results = function(*merge(traced, placed, drop(args, traced)), **kwargs)
        return placing.place_tree(results, outputs, "out_shardings")

    return constrained


@contextlib.contextmanager
def disable_jit(disable: bool = True) -> Iterator[None]:
    """Within this block `jit` does nothing and control flow runs as Python, so that a debugger sees real values."""
    with settings.using(disable_jit=disable):
        yield
