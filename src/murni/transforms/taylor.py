"""Taylor mode: every value travels with the terms of its power series in one variable t.

Sums and products have rules of their own. For every other primitive y = f(x), its jvp rule is a differential equation,
dy/dt = jvp(x, dx/dt), so term k of y follows from term k - 1 of that rule's result. Terms are
computed on demand, and an operation that a rule repeats is the same series, so the equation may refer to y itself.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from murni.core import dtypes
from murni.core.array import Array, Concrete
from murni.core.graph import Graph, Var, map_subgraphs, without_effects
from murni.core.lists import Flags, cut, either
from murni.core.primitive import Effect, Primitive
from murni.core.skeleton import FlatFunction, split
from murni.core.source import at, user_source
from murni.core.staging import graph_of, stage
from murni.core.tracing import Params, Trace, Tracer, under
from murni.primitives.arithmetic import add, div, mul, neg, sub
from murni.primitives.control import call_p, checkpoint_p, cond_p, scan_p, while_p
from murni.primitives.shapes import instantiate
from murni.transforms.arguments import Function, user_facing
from murni.transforms.autodiff.gradients import internal_tangents, public_tangent
from murni.transforms.control.carries import settle
from murni.transforms.custom.custom_batching import custom_vmap_p

Term = Array | None  # None is zero.

_LINEAR = frozenset(
    """add all_gather band barrier broadcast complex concatenate constrain convert cumulative dynamic_slice
    dynamic_update_slice fft gather imag match neg pad real reduce reshape reverse rounded scatter select slice sub
    transpose window""".split()  # noqa: SIM905
)
_BILINEAR = frozenset(["conv", "dot", "mul"])
_CONSTANT = frozenset(["bitcast", "ceil", "floor", "round", "stop_gradient"])


class Series(Tracer):
    __slots__ = ("next_term", "terms")

    owner: "TaylorTrace"

    def __init__(
        self, trace: "TaylorTrace", terms: Iterable[Any], next_term: Callable[[int], Term] | None = None
    ) -> None:
        self.owner, self.terms, self.next_term = trace, list(terms), next_term
        self.type = self.terms[0].type

    def term(self, k: int) -> Any:
        while len(self.terms) <= k:
            assert self.next_term
            self.terms.append(self.next_term(len(self.terms)))
            self.owner.extended.append((self, len(self.terms) - 1))
        return self.terms[k]

    def known_value(self) -> Array:
        return self.terms[0]


class Expansion(NamedTuple):
    """How far the series go, and whether their terms are derivatives or coefficients.

    One is never converted to the other, as the factorials would overflow long before the terms do.
    """

    order: int
    derivatives: bool

    def step(self, k: int) -> int:
        """Term k - 1 of dx/dt is this times term k of x."""
        return 1 if self.derivatives else k

    def weight(self, k: int, i: int) -> float:
        """Of the product of terms i and k - i, in term k of a product."""
        return float(math.comb(k, i)) if self.derivatives else 1


def _total(terms: Iterable[Term]) -> Term:
    present = [term for term in terms if term is not None]
    return functools.reduce(add, present) if present else None


def _scaled(term: Term, factor: float) -> Term:
    return term if term is None or factor == 1 else mul(term, factor)


class TaylorTrace(Trace):
    name = "jet"

    def __init__(self, expansion: Expansion) -> None:
        super().__init__()
        self.expansion, self.order = expansion, expansion.order
        # While one of the function's operations is being expanded: those that jvp rules have bound, by their operands.
        self.seen: dict[Any, list[tuple[Params, Sequence[Array], Any]]] | None = None
        self.extended: list[tuple[Series, int]] = []  # The terms computed for the latest order, operands first.

    def term(self, x: Any, k: int) -> Any:
        return x.term(k) if self.owns(x) else None if k else x

    def process(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> Any:
        if self.seen is not None and primitive.effects & Effect.ORDERED and primitive.name != "io_callback":
            return []  # A rule is repeating the function, whose checks and prints have happened.
        if not any(map(self.owns, operands)):
            with under(self.parent):
                return self.parent.process(primitive, operands, params if self.seen is None else _quiet(params))
        if primitive is custom_vmap_p:  # Its jvp rule would nest a graph for each order.
            return params["body"](*operands)
        results = (
            self._completed(primitive, operands, params)
            if self.seen is None
            else self._shared(primitive, operands, params)
        )
        return results if primitive.multiple else results[0]

    def process_custom(self, call: Any, operands: Sequence[Array]) -> list[Array]:
        """Rules that call each other's functions must get the same series, or their number would multiply."""
        if self.seen is None or call.identity is None:
            return call.stage(operands)
        alike = self.seen.setdefault((call.identity(), *map(_identity, operands)), [])
        if alike:
            stage(call.function, [x.type for x in operands])  # That tells the caller the structure of its result.
        else:
            alike.append(({"call": call}, operands, call.stage(operands)))
        return list(alike[0][2])

    def _completed(self, primitive: Primitive, operands: Sequence[Array], params: Params) -> list[Array]:
        """One of the function's own operations, with all its terms. What the rules made on the way is let go."""
        self.seen = {}
        try:
            with under(self.parent):
                if primitive in _HOLDERS:
                    found = self._through_graphs(primitive, operands, params, self.order)
                else:
                    found = self._all_terms(self._shared(primitive, operands, params, first_run=True))
        finally:
            self.seen, self.extended = None, []
        return [Series(self, terms) if any(term is not None for term in terms[1:]) else terms[0] for terms in found]

    def _all_terms(self, results: Sequence[Array]) -> list[list[Any]]:
        for order in range(1, self.order + 1):
            # Each order needs one more term of all that the last did. Asking in that sequence keeps the stack shallow.
            needed, self.extended = self.extended, []
            for x, k in [*needed, *((x, order - 1) for x in results)]:
                self.term(x, k + 1)
        return [[self.term(x, k) for k in range(self.order + 1)] for x in results]

    def _shared(self, primitive: Primitive, operands: Sequence[Array], params: Params, first_run: bool = False) -> Any:
        assert self.seen is not None
        alike = self.seen.setdefault((primitive, *map(_identity, operands)), [])
        for own, _, results in alike:
            if own == params:
                return list(results)
        with under(self.parent):
            values = primitive.bind(*(self.term(x, 0) for x in operands), **params if first_run else _quiet(params))
        values = values if primitive.multiple else [values]
        terms = functools.cache(self._recurrence(primitive, operands, params, results := []))
        for i, x in enumerate(values):
            moves = dtypes.is_inexact(x.dtype) and primitive.name not in _CONSTANT
            results.append(Series(self, [x], lambda k, i=i: terms(k)[i]) if moves else x)  # type: ignore[misc]
        alike.append((params, operands, results))  # Holding the operands keeps their ids unique.
        return list(results)

    def _recurrence(
        self, primitive: Primitive, operands: Sequence[Array], params: Params, results: Sequence[Array]
    ) -> Callable[[int], Sequence[Term]]:
        """From k, the term k of each result. It may read their earlier ones."""

        def jvp(primals: Sequence[Array], tangents: Sequence[Term]) -> Sequence[Term]:
            if primitive.jvp is None:
                raise NotImplementedError(f"{primitive.name} has no derivative. Give it a jvp rule.{at(user_source())}")
            moved = primitive.jvp(primals, tangents, **params)[1]
            return moved if primitive.multiple else [moved]

        def convolution(x: Array, y: Array, k: int, start: int, product: Callable[..., Array]) -> Term:
            pairs = ((self.term(x, i), self.term(y, k - i), self.expansion.weight(k, i)) for i in range(start, k + 1))
            return _total(_scaled(product(a, b), weight) for a, b, weight in pairs if a is not None and b is not None)

        def linear(k: int) -> Sequence[Term]:
            terms = [self.term(x, k) for x in operands]
            if all(term is None for term in terms):
                return [None] * len(results)
            return jvp([self.term(x, 0) for x in operands], terms)

        def quotient(k: int) -> Sequence[Term]:
            own, rest = self.term(operands[0], k), convolution(operands[1], results[0], k, 1, mul)
            left = own if rest is None else neg(rest) if own is None else sub(own, rest)
            return [None if left is None else div(left, self.term(operands[1], 0))]

        @functools.cache
        def rates() -> Sequence[Term]:
            tangents = [self._rate(x) if isinstance(x, Series) and self.owns(x) else None for x in operands]
            with under(self):
                return jvp(operands, tangents)

        if primitive in _HOLDERS:  # Only in a rule, which may feed it its own earlier terms: so it runs for each order.
            return lambda k: [terms[k] for terms in self._through_graphs(primitive, operands, _quiet(params), k)]
        if primitive.name in _LINEAR and params.get("kind", params.get("combine")) in (None, "sum", "add", "set"):
            return linear
        if primitive.name in _BILINEAR:
            return lambda k: [convolution(operands[0], operands[1], k, 0, functools.partial(primitive.bind, **params))]
        if primitive is div:
            return quotient
        return lambda k: [
            None if rate is None else _scaled(self.term(rate, k - 1), 1 / self.expansion.step(k)) for rate in rates()
        ]

    def _rate(self, x: Series) -> Series:
        """The series of dx/dt."""
        return Series(
            self, [instantiate(x.term(1), x.type)], lambda k: _scaled(x.term(k + 1), self.expansion.step(k + 1))
        )

    def _through_graphs(self, primitive: Primitive, operands: Sequence[Array], params: Params, order: int) -> list[Any]:
        moving = [self.owns(x) for x in operands]
        params, flags = _HOLDERS[primitive](
            moving, self.expansion._replace(order=order), **params
        )  # It may add carries to `moving`.
        expanded = _expanded([[self.term(x, k) for k in range(order + 1)] for x in operands], moving)
        return _grouped(primitive.bind(*expanded, **params), flags, order)


def _identity(x: Array) -> Any:
    """A rule makes its scalar constants anew at each call."""
    return (x.type, x.buffer.tobytes()) if type(x) is Concrete and not x.ndim else id(x)


def _quiet(params: Params) -> Params:
    return map_subgraphs(params, without_effects)


def _expanded(series: Iterable[Sequence[Any]], moving: Flags) -> list[Array]:
    """Each value, followed by its further terms if it is `moving`."""
    return [
        instantiate(x, terms[0].type) for terms, flag in zip(series, moving) for x in (terms if flag else terms[:1])
    ]


def _grouped(values: Sequence[Any], moving: Flags, order: int) -> list[list[Any]]:
    """The inverse of `_expanded`."""
    runs = cut(values, *(1 + order * flag for flag in moving))[:-1]
    return [run + [None] * (order + 1 - len(run)) for run in runs]


def _push(
    function: Callable[..., Sequence[Array]], series: Sequence[Sequence[Any]], up_to: Expansion
) -> list[list[Any]]:
    with TaylorTrace(up_to) as trace:
        results = function(*(Series(trace, x) if any(t is not None for t in x[1:]) else x[0] for x in series))
        return [[trace.term(y, k) for k in range(up_to.order + 1)] for y in results]


def taylor_graph(graph: Graph, moving: Flags, up_to: Expansion, forced: Flags = ()) -> tuple[Graph, list[bool]]:
    """`graph` with further terms after each moving input and output, and which outputs move; the first `forced` do."""

    def make() -> tuple[Graph, list[bool]]:
        flags: list[bool] = []

        def function(*values: Array) -> list[Array]:
            found = _push(graph, _grouped(values, moving, up_to.order), up_to)
            wanted = [*forced, *[False] * (len(found) - len(forced))]
            flags.extend(either([any(t is not None for t in terms[1:]) for terms in found], wanted))
            return _expanded(found, flags)

        types = [type for type, flag in zip(graph.input_types, moving) for _ in range(1 + up_to.order * flag)]
        return graph_of(function, types), flags

    return graph.derived(("taylor", tuple(moving), up_to, tuple(forced)), make)


# Each of these gives the parameters of an operation on expanded operands, and which of its results move.
def _call(moving: list[bool], up_to: Expansion, body: Graph, **params: Any) -> tuple[Params, Flags]:
    graph, flags = taylor_graph(body, moving, up_to)
    return params | {"body": graph}, flags


def _cond(moving: list[bool], up_to: Expansion, branches: Sequence[Graph]) -> tuple[Params, Flags]:
    flags = either(*(taylor_graph(branch, moving[1:], up_to)[1] for branch in branches))
    return {"branches": tuple(taylor_graph(branch, moving[1:], up_to, flags)[0] for branch in branches)}, flags


def _loop(moving: list[bool], up_to: Expansion, body: Graph, constants: int, carries: int) -> tuple[Params, Flags]:
    moving[:] = settle(moving, constants, carries, lambda flags, state: taylor_graph(body, flags, up_to, state)[1])
    graph, flags = taylor_graph(body, moving, up_to, moving[constants : constants + carries])
    return {"body": graph, "constants": constants + up_to.order * sum(moving[:constants])}, flags


def _scan(moving: list[bool], up_to: Expansion, body: Graph, constants: int, carries: int, **params: Any) -> Any:
    own, flags = _loop(moving, up_to, body, constants, carries)
    return params | own | {"carries": carries + up_to.order * sum(flags[:carries])}, flags


def _while(moving: list[bool], up_to: Expansion, test: Graph, body: Graph, constants: int) -> tuple[Params, Flags]:
    own, flags = _loop(moving, up_to, body, constants, len(body.outputs))
    inputs = [
        x for var, flag in zip(test.inputs, moving) for x in (var, *(Var(var.type) for _ in range(up_to.order * flag)))
    ]
    return own | {"test": Graph(inputs, test.ops, test.outputs)}, flags


_HOLDERS: dict[Primitive, Callable[..., tuple[Params, Flags]]] = {
    call_p: _call,
    checkpoint_p: _call,
    cond_p: _cond,
    scan_p: _scan,
    while_p: _while,
}


@user_facing
def jet(fun: Function, primals: Sequence[Any], series: Sequence[Any], factorial_scaled: bool = True) -> tuple[Any, Any]:
    """`fun(*primals)`, and its derivatives of orders 1 to n along a curve, in time polynomial in n.

    `series[i]` lists the n derivatives of argument i. In the second result, each array of the first has such a list.
    Without `factorial_scaled`, the lists hold Taylor coefficients: derivative k over k!.
    """
    is_listed = isinstance(primals, tuple | list) and isinstance(series, tuple | list) and len(primals) == len(series)
    if (
        not is_listed
        or len(orders := {len(terms) if hasattr(terms, "__len__") else None for terms in series}) != 1
        or None in orders
    ):
        raise ValueError(
            "jet takes a tuple of arguments and, for each, a list of as many derivatives as for the others: "
            f"jet(f, (x, y), ([dx, ddx], [dy, ddy])).{at(user_source())}"
        )
    arrays, skeleton = split(tuple(primals))
    types, flat = [x.type for x in arrays], FlatFunction(fun, skeleton)
    given = [internal_tangents(skeleton, types, terms, "series term") for terms in zip(*series)]
    found = _push(flat, list(zip(arrays, *given)), Expansion(len(given), bool(factorial_scaled)))
    lists = [[public_tangent(term, y.type) for term in terms] for y, *terms in found]
    return flat.out.fill(terms[0] for terms in found), flat.out.fill(lists, keep_statics=False)
