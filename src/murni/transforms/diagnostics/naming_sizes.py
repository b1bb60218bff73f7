"""The `shapes=` under which some calls of a function would have shared one trace."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from murni.core import tree
from murni.core.sizes import Size
from murni.core.sizes.substitution import substituted, symbols_of
from murni.core.skeleton import Skeleton
from murni.core.types import ArrayType
from murni.transforms.arguments import Function, positional_names
from murni.transforms.named_sizes import children_by_name

Values = tuple[int, ...]  # Of one axis, in each call.
_UNEQUAL = object()


class Call(NamedTuple):
    arguments: Skeleton
    types: Sequence[ArrayType]
    sizes: Mapping[str, int]  # Of the names that are in `types` already.

    def real_shapes(self) -> list[tuple[int, ...]]:
        values = {symbol: self.sizes[symbol.text] for symbol in symbols_of(*self.types)}
        return [substituted(type.shape, values) for type in self.types]


class _Axes:
    """What a spec says of each axis of one array. It is a leaf."""

    def __init__(self, words: Sequence[str]) -> None:
        self.words = list(words)

    def texts(self) -> list[str | None]:
        """The specs that mean this, the plainest first."""
        words = self.words
        if not (named := [axis for axis, word in enumerate(words) if word != "_"]):
            return [None]
        forms = [words, [*words[: named[-1] + 1], "..."], ["...", *words[named[0] :]]]
        return [", ".join(form) for form in sorted(forms, key=len)]


def suggested_shapes(function: Function, calls: Sequence[Call]) -> Any:
    """For those of `calls` that differ from the last only in their sizes. None if no literal can say it."""

    def form(call: Call) -> Any:
        return call.arguments.structure, [n for n, _ in call.arguments.statics], [type.ndim for type in call.types]

    calls = [call for call in calls if form(call) == form(calls[-1])]
    args, kwargs = given = calls[-1].arguments.fill(_axes(calls), keep_statics=False)
    if (common := _common(given)) is not _UNEQUAL and len(args) + len(kwargs) == 1:
        return common
    names, specs, by_keyword = positional_names(function), [*map(_prefix, args)], _prefix_by_name(kwargs)
    if not by_keyword and len(args) >= len(names):
        return tuple(specs)
    if any(spec is not None for spec in specs[len(names) :]):
        return None if common is _UNEQUAL else common
    return {name: spec for name, spec in zip(names, specs) if spec is not None} | by_keyword


def _axes(calls: Sequence[Call]) -> list[_Axes]:
    """Axes that have a name keep it. Others that vary get one, or a multiple of one that they have always followed."""
    values = [[*zip(*shapes)] for shapes in zip(*(call.real_shapes() for call in calls))]
    types = max(calls, key=lambda call: len(call.sizes)).types  # A name that is zero is missing from its call.
    axes = [[*zip(type.shape, own)] for type, own in zip(types, values)]
    known = {own: str(size) for size, own in itertools.chain(*axes) if type(size) is Size and len(set(own)) > 1}
    varying = [own for size, own in itertools.chain(*axes) if len(set(own)) > 1 and own not in known]
    bases, related = [own for own, text in known.items() if text.isidentifier()], {}
    for own in sorted(set(varying), key=lambda own: (max(own) - min(own), own)):
        if not any(_relation(own, base) for base in bases):
            bases.append(own)
        related[own] = next(base for base in bases if base == own or _relation(own, base))
    fresh = _names({name for call in calls for name in call.sizes})
    for own in varying:
        name = known.get(base := related[own]) or known.setdefault(base, next(fresh))
        scale, shift = _relation(own, base) or (1, 0)
        known[own] = f"{scale}*" * (scale > 1) + name + f" {'+-'[shift < 0]} {abs(shift)}" * bool(shift)
    return [_Axes([str(size) if type(size) is Size else known.get(own, "_") for size, own in row]) for row in axes]


def _relation(values: Values, base: Values) -> tuple[int, int] | None:
    """(scale, shift) that turn `base` into `values`. Any two points lie on a line, so it takes three."""
    scale = (max(values) - min(values)) // (max(base) - min(base))
    shifts = {value - scale * own for value, own in zip(values, base)}
    return (scale, shifts.pop()) if len(shifts) == 1 and len(set(base)) > 2 else None


def _names(taken: set[str]) -> Iterator[str]:
    return (name for name in itertools.chain("nmk", map("n{}".format, itertools.count(4))) if name not in taken)


def _common(node: Any) -> Any:
    """One spec for all the arrays in `node`, if there is one."""
    first, *others = [leaf.texts() for leaf in tree.leaves(node)] or [[None]]
    return next((text for text in first if all(text in texts for texts in others)), _UNEQUAL)


def _prefix(node: Any) -> Any:
    if (common := _common(node)) is not _UNEQUAL:
        return common
    return type(node)(map(_prefix, node)) if type(node) in (tuple, list) else _prefix_by_name(node)


def _prefix_by_name(node: Any) -> dict[Any, Any]:
    return {name: spec for name, child in children_by_name(node).items() if (spec := _prefix(child)) is not None}
