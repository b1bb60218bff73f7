"""A scope that no call belongs to. All that is known of its sizes is what its constraints say."""

import math
from collections.abc import Sequence
from fractions import Fraction

from murni.core.sizes import polynomials as poly
from murni.core.sizes.arithmetic import terms_of
from murni.core.sizes.notation import parse_constraint
from murni.core.sizes.polynomials import Polynomial, Symbol
from murni.core.sizes.scopes import Scope
from murni.core.source import at, user_source

_CHAINED = 4  # How many constraints one comparison may draw on.
_REWRITES = 64  # Equations that need more go round in a circle.


class SymbolicScope(Scope):
    """The names that symbolic shapes share, with constraints such as "n >= 4", "n <= m" and "mod(n, 2) == 0".

    Comparisons of sizes draw on the inequalities. An equation replaces its left side by its right wherever that occurs.
    """

    def __init__(self, constraints_str: Sequence[str] = ()) -> None:
        super().__init__()
        self.constraints = tuple(constraints_str)
        if isinstance(constraints_str, str) or not all(isinstance(text, str) for text in self.constraints):
            raise _invalid(f"The constraints must be a list of texts such as ['n >= 4'], not {constraints_str!r:.60}.")
        self._gaps: list[Polynomial] = []  # None of them is negative.
        self._equations: list[tuple[Polynomial, Polynomial]] = []  # One term, and what replaces it.
        for is_turn_of_equations in (True, False):  # The inequalities are about what the equations leave.
            for text in self.constraints:
                if ("==" in text) == is_turn_of_equations:
                    self._add(text)
        for gap in self._gaps * len(self._gaps):  # One name's limits may follow from another's.
            _narrow(gap)
        if any(poly.greatest(gap) < 0 or self.implies(poly.plus(poly.constant(-1), gap, -1)) for gap in self._gaps):
            raise _invalid(f"No sizes of one or more meet the constraints {list(self.constraints)}. Loosen them.")

    def __repr__(self) -> str:
        return f"SymbolicScope({list(self.constraints)})"

    def _add(self, text: str) -> None:
        try:
            greater, lesser, is_equation = parse_constraint(text, self)
        except ValueError as error:
            raise _invalid(str(error)) from None
        left, gap = terms_of(greater) or {}, terms_of(greater - lesser) or {}
        if is_equation and poly.as_integer(gap) is None:
            lead = next(iter(left)) if len(left) == 1 and any(left) else None
            if lead not in gap:  # As in mod(n, 2), which is n less twice the quotient.
                lead = max(gap, key=lambda monomial: sorted((atom.order for atom in monomial), reverse=True))
            term = {lead: abs(gap[lead])}
            value = poly.plus(term, gap, -1 if gap[lead] > 0 else 1)
            self._gaps.append(poly.plus(value, poly.constant(poly.least(term)), -1))
            self._equations.append((term, value))
            self._gaps = [*map(self.rewritten, self._gaps)]
        self._gaps += [gap, poly.plus({}, gap, -1)] if is_equation else [gap]

    def rewritten(self, terms: Polynomial) -> Polynomial:
        others = (symbol for atom in poly.atoms_of(terms) for symbol in atom.symbols)
        if other := next((symbol for symbol in others if self.excludes(symbol.scope)), None):
            raise _invalid(
                f"Invalid mixing of symbolic scopes: {other.text} has another than the rest of {poly.spelt(terms)}. "
                "Make the shapes in one call of symbolic_shape, or pass the same scope= to each."
            )
        for _ in range(_REWRITES):
            found = (
                poly.times(factor, poly.plus(value, term, -1))
                for term, value in self._equations
                for monomial, scale in terms.items()
                if (factor := poly.exact_quotient({monomial: scale}, term))
            )
            if (change := next(found, None)) is None:
                return terms
            terms = poly.plus(terms, change)
        raise _invalid(f"The equations in {self} replace sizes without end. Keep each left side out of the right ones.")

    def excludes(self, other: Scope) -> bool:
        return other is not self and isinstance(other, SymbolicScope)

    def implies(self, gap: Polynomial) -> bool:
        """The `facts` that Murni's own code adds, as it takes sizes to be large, are no constraints and don't count."""
        return _follows(gap, self._gaps, _CHAINED)


def _narrow(gap: Polynomial) -> None:
    """Give the names the limits that `gap >= 0` sets, so that those also bound their products and quotients."""
    for symbol in (atom for atom in poly.atoms_of(gap) if type(atom) is Symbol):
        factor, rest = poly.factored(gap, symbol)
        if (scale := poly.as_integer(factor)) and (most := poly.greatest(rest)) < math.inf:
            if scale > 0:
                symbol.floor = max(symbol.floor, -(most // scale))
            else:
                symbol.ceilings = [poly.constant(min(most // -scale, poly.greatest({(symbol,): 1})))]


def _follows(gap: Polynomial, known: Sequence[Polynomial], depth: int) -> bool:
    """Whether `gap` is not negative: takes away a multiple of one of `known` that cancels a term, and goes on."""
    if poly.least(gap) >= 0:
        return True
    return depth > 0 and any(
        _follows(poly.plus(gap, own, -Fraction(gap[monomial], scale)), [x for x in known if x is not own], depth - 1)
        for own in known
        for monomial, scale in own.items()
        if monomial and gap.get(monomial, 0) * scale > 0
    )


def _invalid(problem: str) -> ValueError:
    return ValueError(f"{problem}{at(user_source())}")
