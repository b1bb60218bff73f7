"""A function as StableHLO text, for other tools."""

from typing import Any

from murni.transforms.arguments import Function, user_facing
from murni.transforms.jit.abstract_call import stablehlo_text


@user_facing
def to_stablehlo(fun: Function, /, *args: Any, **kwargs: Any) -> str:
    """The StableHLO module that computes `fun` for arguments like these, which may be ShapeDtypeStructs.

    Its `main` takes the arrays among the arguments, and gives those among the results, in the order of their trees.
    If `fun` is a module, its own arrays come first. With sharded arguments it is the program of one device. It needs no
    jaxlib, and has no custom call.
    """
    return stablehlo_text(fun, args, kwargs)
