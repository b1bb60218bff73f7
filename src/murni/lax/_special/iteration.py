"""Loops in which each element stops by itself. On a CPU, a block of elements leaves as soon as its own are done."""

from collections.abc import Callable, Sequence

from murni.core.array import Array
from murni.core.lists import cut
from murni.primitives.elementwise import and_, select
from murni.primitives.reductions import reduce
from murni.primitives.shapes import full
from murni.transforms.control.while_loop import while_loop


def any_of(flags: Array) -> Array:
    return reduce(flags, "or", range(flags.ndim))


def while_each(
    step: Callable[..., Sequence[Array]], pending: Array, results: Sequence[Array], working: Sequence[Array] = ()
) -> list[Array]:
    """The `results` of each element after its own last step, so that none depends on its neighbours.

    `step(pending, *results, *working)` gives whether each element needs another step, and the new values. Those that
    are `working` change on, and may be shared by all elements, as a counter is.
    """

    def advance(state: Sequence[Array]) -> list[Array]:
        (going,), new, rest = cut(step(*state), 1, len(results))
        return [and_(state[0], going), *(select(state[0], *pair) for pair in zip(new, state[1:])), *rest]

    return while_loop(lambda state: any_of(state[0]), advance, [pending, *results, *working])[1 : 1 + len(results)]


def only_where(
    needed: Array, function: Callable[..., Array], otherwise: Array, *operands: tuple[Array, float]
) -> Array:
    """A costly elementwise `function` where it is `needed`, which a block that has no such element skips.

    Each operand comes with a harmless value, which stands in for it elsewhere.
    """

    def step(pending: Array, _: Array) -> list[Array]:
        return [full((), False, pending.dtype), function(*(select(pending, *pair) for pair in operands))]

    return while_each(step, needed, [otherwise])[0]
