"""Putting arrays where the user asks: sharding constraints, and the `device` and `out_sharding` of functions."""

import functools
from typing import Any, cast

from murni.core import tree
from murni.core.array import Array, Concrete, as_array, is_array_like
from murni.core.devices import platform
from murni.core.primitive import context
from murni.core.sharding import as_sharding
from murni.core.source import at, user_source
from murni.core.tracing import EAGER
from murni.primitives.placement import constrain
from murni.transforms.arguments import F, user_facing
from murni.transforms.jit.spmd import moved


def place(x: Array, placement: Any, what: str) -> Array:
    """`x` on a device or in a sharding. Under a transformation, that is a constraint."""
    if placement is None:
        return x
    sharding = as_sharding(placement, what)
    if sharding.mesh.empty and not sharding.mesh.device_list:  # What a type has where no mesh is known.
        return x
    if context.trace is EAGER and isinstance(x, Concrete) and sharding.spec.UNCONSTRAINED not in sharding.spec:
        return moved(x, sharding)
    return x if sharding.mesh.empty and len(platform().devices) == 1 else constrain(x, sharding)


def place_tree(values: Any, placements: Any, what: str) -> Any:
    """`placements` is a prefix of the tree `values`. Leaves that are no arrays or numbers stay as they are."""
    leaves, structure = tree.flatten(values)
    try:
        own = tree.broadcast_prefix(placements, values, lambda node: node is None)
    except ValueError as error:
        raise ValueError(f"{what} must be a prefix of the tree that it describes. {error}{at(user_source())}") from None
    return structure.unflatten([place(as_array(x), p, what) if is_array_like(x) else x for x, p in zip(leaves, own)])


@user_facing
def with_sharding_constraint(x: Any, shardings: Any) -> Any:
    """The tree `x`, laid out as `shardings` says. Its cotangent is laid out in the same way."""
    return place_tree(x, shardings, "A sharding constraint")


def places_result(function: F) -> F:
    """Puts the result where the keyword `device` or `out_sharding` says. `function` declares them, and ignores them."""

    @functools.wraps(function)
    def placed(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        placements = kwargs.pop("out_sharding", None), kwargs.pop("device", None)
        result = function(*args, **kwargs)
        for placement in placements:
            if placement is not None:
                result = place_tree(result, placement, "A device or an out_sharding")
        return result

    return cast(F, placed)
