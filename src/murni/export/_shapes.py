"""Symbolic shapes from text."""

from collections.abc import Sequence
from typing import Any

from murni.core import tree
from murni.core.sizes import as_size, is_symbolic, maximum, minimum
from murni.core.sizes.constraints import SymbolicScope
from murni.core.sizes.notation import parse_shape
from murni.core.source import at, user_source
from murni.transforms.shapes import ShapeDtypeStruct, abstract_split


def _invalid(problem: str) -> ValueError:
    return ValueError(f"{problem}{at(user_source())}")


def _scope(constraints: Sequence[str], scope: SymbolicScope | None) -> SymbolicScope:
    if scope is None:
        return SymbolicScope(constraints)
    if not isinstance(scope, SymbolicScope):
        raise _invalid(f"scope must be a SymbolicScope, such as the .scope of a symbolic size, not {scope!r:.60}.")
    if constraints:
        raise _invalid("A scope takes no further constraints. Give them all to SymbolicScope(...).")
    return scope


def _parsed(subject: str, text: Any, scope: SymbolicScope, like: Sequence[Any] | None) -> tuple[Any, ...]:
    if not isinstance(text, str | None):
        raise _invalid(f"{subject}: a spec is None or text such as 'b, n', not {text!r:.60}.")
    subject += "" if like is None else f", for the shape {tuple(like)}"
    try:
        shape = parse_shape(text, scope, like)
    except ValueError as error:
        raise _invalid(f"{subject}: {error}") from None
    for size, given in zip(shape, () if like is None else like):
        if given is not None and not is_symbolic(size) and size != given:
            raise _invalid(f"{subject}: {text!r} has {size} in place of {given}. Change one of them, or write _.")
    return shape


def symbolic_shape(
    shape_spec: str | None,
    *,
    constraints: Sequence[str] = (),
    scope: SymbolicScope | None = None,
    like: Sequence[Any] | None = None,
) -> tuple[Any, ...]:
    """The sizes that text such as "b, 2*n, 3" lists, for a ShapeDtypeStruct. Each name stands for one or more.

    `_` takes one size from the shape `like`, and `...` takes the rest. Sizes combine only if they share a `scope`.
    Without one, the names get a new scope with these `constraints`.
    """
    return _parsed("symbolic_shape", shape_spec, _scope(constraints, scope), like)


def symbolic_args_specs(
    args: Any, shapes_specs: Any, constraints: Sequence[str] = (), scope: SymbolicScope | None = None
) -> Any:
    """`args` with a ShapeDtypeStruct for each array. `shapes_specs`, a prefix of its tree, has their `symbolic_shape`s.

    A spec of None keeps the shape.
    """
    scope, (leaves, structure) = _scope(constraints, scope), tree.flatten(args)
    specs = tuple(shapes_specs) if isinstance(args, tuple) and isinstance(shapes_specs, list) else shapes_specs
    try:
        texts = tree.broadcast_prefix(specs, args, lambda node: node is None)
    except ValueError as error:
        raise _invalid(f"symbolic_args_specs: the specs must be a prefix of the arguments' tree. {error}") from None
    # A description may have None for a size that its spec names.
    arguments = abstract_split(structure.unflatten([0 if isinstance(x, ShapeDtypeStruct) else x for x in leaves]))[1]
    models = map(ShapeDtypeStruct.like, arguments.at_arrays(leaves))
    return arguments.fill(
        ShapeDtypeStruct(_parsed(f"symbolic_args_specs: {path}", text, scope, model.shape), model.dtype)
        for path, text, model in zip(arguments.paths("args"), arguments.at_arrays(texts), models)
    )


def is_symbolic_dim(p: Any) -> bool:
    """Whether `p` is a symbolic size, and so no integer."""
    return is_symbolic(p)


def max_dim(d1: Any, d2: Any) -> Any:
    """The larger of two sizes, as a size. Python's `max` would have to compare them."""
    return maximum(as_size(d1), as_size(d2))


def min_dim(d1: Any, d2: Any) -> Any:
    """The smaller of two sizes, as a size."""
    return minimum(as_size(d1), as_size(d2))
