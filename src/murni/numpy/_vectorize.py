"""`vectorize`: NumPy's broadcasting for a function written for single examples."""

import functools
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from murni.core.array import Array, as_array
from murni.numpy._conversion import asarray
from murni.numpy._shapes import broadcast_shapes
from murni.primitives.shapes import reshape
from murni.transforms.batching.vmap import vmap

Core = tuple[str, ...]

_GROUP = r"\((?:\w+(?:,\w+)*)?\)"
_SIGNATURE = re.compile(rf"({_GROUP}(?:,{_GROUP})*)->({_GROUP}(?:,{_GROUP})*)")


def _parse(signature: str) -> list[list[Core]]:
    match = _SIGNATURE.fullmatch("".join(signature.split()))
    if not match:
        raise ValueError(f"{signature!r} is not a valid gufunc signature. Write it like '(n,m),(m)->(n)'.")
    return [[tuple(re.findall(r"\w+", group)) for group in re.findall(_GROUP, side)] for side in match.groups()]


def _note_sizes(x: Array, core: Core, sizes: dict[str, int]) -> None:
    if x.ndim < len(core):
        raise ValueError(f"vectorize: {x.type} does not have enough axes for the core dimensions {core}.")
    for name, size in zip(core, x.shape[x.ndim - len(core) :]):
        if sizes.setdefault(name, size) != size:
            raise ValueError(f"vectorize: inconsistent size for the core dimension {name!r}: {sizes[name]} and {size}.")


def _check_results(results: Any, cores: Sequence[Core], sizes: dict[str, int]) -> None:
    found = results if isinstance(results, tuple) else (results,)
    if len(found) != len(cores):
        raise TypeError(f"vectorize: the signature has {len(cores)} results, but the function returned {len(found)}.")
    for x, core in zip(map(as_array, found), cores):
        if x.ndim != len(core):
            raise ValueError(f"vectorize: a result is {x.type}, but its core dimensions are {core}. Fix signature=.")
        _note_sizes(x, core, sizes)


def vectorize(
    pyfunc: Callable[..., Any], *, excluded: Collection[int | str] = frozenset(), signature: str | None = None
) -> Callable[..., Any]:
    """`pyfunc` mapped over the broadcast leading axes of its positional arguments.

    `signature`, such as "(n,m),(m)->(n)", names the last axes that `pyfunc` sees; without it, it sees scalars.
    Arguments whose position or keyword is in `excluded`, and None, are passed as they are.
    """
    if not all(isinstance(key, str) or (isinstance(key, int) and key >= 0) for key in excluded):
        raise TypeError(f"excluded must hold keywords and non-negative positions, not {excluded!r}.")
    inputs, outputs = (None, None) if signature is None else _parse(signature)

    @functools.wraps(pyfunc)
    def vectorized(*args: Any, **kwargs: Any) -> Any:
        if stray := [name for name in kwargs if name not in excluded]:
            raise TypeError(f"vectorize maps positional arguments only. Pass {stray} by position, or exclude them.")
        places = [i for i in range(len(args)) if i not in excluded]
        if inputs is not None and len(inputs) != len(places):
            raise TypeError(f"The signature {signature!r} has {len(inputs)} arguments, but the call has {len(places)}.")
        cores = {i: core for i, core in zip(places, inputs or [()] * len(places)) if args[i] is not None}
        arrays, sizes = [asarray(args[i]) for i in cores], dict[str, int]()
        for x, core in zip(arrays, cores.values()):
            _note_sizes(x, core, sizes)
        leading = [x.shape[: x.ndim - len(core)] for x, core in zip(arrays, cores.values())]
        batch = broadcast_shapes(*leading)

        def mapped(*examples: Array) -> Any:
            given = dict(zip(cores, examples))
            results = pyfunc(*(given.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            if outputs is not None:
                _check_results(results, outputs, sizes)
            return results

        # An argument is shared along each axis that it lacks or has only once.
        spans = [[i for i in range(-len(own), 0) if own[i] == batch[i]] for own in leading]
        for axis in range(-1, -len(batch) - 1, -1):
            mapped = vmap(mapped, tuple(0 if axis in own else None for own in spans))
        shapes = [(*(batch[i] for i in own), *x.shape[len(lead) :]) for x, own, lead in zip(arrays, spans, leading)]
        return mapped(*map(reshape, arrays, shapes))

    return vectorized
