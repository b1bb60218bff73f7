"""A call of a function that is traced as `jit` would trace it, but not run."""

import functools
import types
from collections.abc import Sequence
from typing import Any

from murni.compiler import distributed, stablehlo
from murni.compiler.padding import with_lengths
from murni.compiler.partition import Partitioned
from murni.core import tree
from murni.core.array import is_array_like
from murni.core.mesh import AbstractMesh
from murni.core.placed import Placed
from murni.core.primitive import Effect, Primitive
from murni.core.sharding import Sharding, as_sharding
from murni.core.skeleton import FlatFunction
from murni.core.source import at, user_source
from murni.core.staging import stage
from murni.core.tracing import Tracer
from murni.transforms.arguments import Function, argument_paths, name_of
from murni.transforms.jit import widening
from murni.transforms.jit.jitted import Jitted, as_arguments, jit
from murni.transforms.jit.spmd import layout_on, mesh_for
from murni.transforms.shapes import abstract_split


class AbstractCall:
    """`arrays`, `shardings` and `donated` go with the inputs of `graph`. `arrays` is None if some are only shapes.

    Without `captures_placed`, the arrays on devices that the function closes over are constants, and not inputs.
    """

    def __init__(
        self, caller: str, function: Function, args: Sequence[Any], kwargs: dict[str, Any], captures_placed: bool = True
    ) -> None:
        if not callable(function):
            raise TypeError(f"{caller} needs a function, but got {function!r:.80}. Write {caller}(f, x), not f(x).")
        self.name = name_of(function)
        jitted, args, kwargs = _as_jitted(function, args, kwargs)
        given = jitted._static.hide(args, kwargs)
        shapes, arguments = abstract_split(given)
        leaves = arguments.at_arrays(tree.leaves(given))
        arrays = as_arguments(leaves) if all(map(is_array_like, leaves)) else None
        flat = FlatFunction(jitted._static.call(jitted.__wrapped__), arguments)
        self.graph, captured = stage(
            flat,
            shapes if arrays is None else [x.type for x in arrays],
            f"{caller}({self.name})",
            lambda: argument_paths(jitted.__wrapped__, arguments),
            captures_placed,
        )
        self.graph = with_lengths(self.graph)
        if widening.has_widening(self.graph):
            self.graph = widening.widened(self.graph, [False] * len(self.graph.inputs))[0]
        if any(isinstance(x, Tracer) for x in captured):
            raise TypeError(f"{caller}: {self.name} closes over a traced value. Pass it instead.{at(user_source())}")
        self.results, donated = flat.out, jitted._donated_arrays(arguments, *given)
        self.arrays: list[Any] | None = None if arrays is None else captured + arrays
        self.donated = donated and (False,) * len(captured) + donated
        self.shardings = [sharding_of_leaf(x) for x in (*captured, *leaves)]
        self.is_placed = any(self.shardings) or Effect.PLACES in self.graph.effects

    def partitioned(self, whole: frozenset[Primitive] = frozenset()) -> tuple[AbstractMesh, Partitioned]:
        """The program of one device. If nothing is placed, no platform need start."""
        mesh = mesh_for(self.graph, self.shardings) if self.is_placed else AbstractMesh((), ())
        given = zip(self.shardings, self.graph.input_types)
        layouts = [layout_on(mesh, sharding, type.ndim) or ((),) * type.ndim for sharding, type in given]
        return mesh, distributed.partitioned(self.graph, mesh, layouts, whole)


def stablehlo_text(function: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    described = AbstractCall("to_stablehlo", function, args, kwargs, captures_placed=False)
    mesh, local = described.partitioned(stablehlo.WHOLE)
    return stablehlo.portable_text(local.closed, mesh.size)


def _as_jitted(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Jitted, Any, Any]:
    """A Module's arrays become arguments, as they are in training, and a `jit` under a wrapper keeps its options."""
    if isinstance(function, functools.partial) and isinstance(function.func, Jitted):
        return function.func, (*function.args, *args), function.keywords | kwargs
    if isinstance(function, types.MethodType):
        if isinstance(function.__func__, Jitted) or _is_node(function.__self__):
            return _as_jitted(function.__func__, (function.__self__, *args), kwargs)
    elif _is_node(function):
        return jit(lambda self, /, *args, **kwargs: self(*args, **kwargs)), (function, *args), kwargs
    return function if isinstance(function, Jitted) else jit(function), args, kwargs


def _is_node(value: Any) -> bool:
    return tree.kind_of(type(value)) is not None


def sharding_of_leaf(leaf: Any) -> Sharding | None:
    if isinstance(leaf, Placed):
        return leaf.sharding
    asked = None if is_array_like(leaf) else getattr(leaf, "sharding", None)
    return asked and as_sharding(asked, "A ShapeDtypeStruct's sharding")
