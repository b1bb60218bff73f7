"""The `shapes=` of `jit`: which sizes of the arguments have names, and their values in one call."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from murni.core import tree
from murni.core.sizes import Size
from murni.core.sizes.arithmetic import of_atom
from murni.core.sizes.notation import parse_shape, solve
from murni.core.sizes.scopes import Scope
from murni.core.sizes.substitution import substituted, symbols_of
from murni.core.skeleton import Skeleton
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.transforms.arguments import Function, Selection, argument_paths, name_of, positional_names


class Named(NamedTuple):
    types: tuple[ArrayType, ...]  # Of the arguments. They are the same for every call that one trace could serve.
    sizes: dict[str, int]

    def for_tracing(self) -> tuple[tuple[ArrayType, ...], Scope | None]:
        """The same types in a scope of their own."""
        if not self.sizes:
            return self.types, None
        scope = Scope(self.sizes)
        symbols = sorted(symbols_of(*self.types), key=lambda symbol: symbol.text)
        return substituted(self.types, {old: of_atom(scope.symbol(old.text)) for old in symbols}), scope


def _is_spec(node: Any) -> bool:
    return node is None or isinstance(node, str)


def children_by_name(node: Any) -> dict[Any, Any]:
    """By key, field or position."""
    named = tree.children_with_keys(node)
    return {next(getattr(key, kind) for kind in ("key", "name", "idx") if hasattr(key, kind)): x for key, x in named}


def _spread(specs: Any, node: Any) -> list[str | None]:
    """The spec of each leaf of `node`. A dict of specs fits any node, and may leave children out."""
    if type(specs) is dict and tree.kind_of(type(node)):
        children = children_by_name(node)
        if unknown := [name for name in specs if name not in children]:
            raise ValueError(f"There is no {unknown[0]!r}. Choose from {list(children)}.")
        return [text for name, child in children.items() for text in _spread(specs.get(name), child)]
    if type(specs) in (tuple, list) and type(node) is type(specs) and len(node) == len(specs):
        return [text for pair in zip(specs, node) for text in _spread(*pair)]
    return tree.broadcast_prefix(specs, node, _is_spec)


class Shapes:
    """`specs` is one spec for all arguments, a tuple with one for each, or a dict of them by name."""

    def __init__(self, function: Function, static: Selection, specs: Any) -> None:
        self.function, self.static, self.scope = function, static, Scope()
        self.specs = tuple(specs) if isinstance(specs, list) else specs
        if wrong := [leaf for leaf in tree.leaves(specs, _is_spec) if not _is_spec(leaf)]:
            raise TypeError(f"shapes= holds None or text such as 'b, n', but has {wrong[0]!r:.60}.{at(user_source())}")
        self._texts: dict[Any, list[str | None]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Shapes, (self.function, self.static, self.specs)

    def _refuse(self, problem: str) -> ValueError:
        return ValueError(f"jit({name_of(self.function)}): {problem}{at(user_source())}")

    def _by_argument(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Any, Any]:
        specs, names = self.specs, positional_names(self.function)
        if _is_spec(specs):
            return specs, specs
        if isinstance(specs, dict):
            if unknown := [name for name in specs if name not in names and name not in kwargs]:
                raise self._refuse(f"shapes= names {unknown[0]!r}, which is no argument. Choose from {names}.")
            by_name = dict(specs)
            specs = [*map(by_name.get, names), *[None] * (len(args) - len(names))]
        else:
            specs = list(specs)
            is_short = len(specs) + len(self.static.positions) in (len(args), len(names))
            # Where a default is left out, (None, "n") may be whole, though it is as long as one without the static.
            is_whole = len(specs) == len(args) + sum(name in names for name in kwargs) and all(
                specs[n] is None for n in self.static.positions if -len(specs) <= n < len(specs)
            )
            if is_short and not is_whole and len(specs) < len(names or args):
                for position in sorted(n % (len(specs) + len(self.static.positions)) for n in self.static.positions):
                    specs.insert(position, None)
            if not len(args) <= len(specs) <= max(len(args), len(names)):
                raise self._refuse(
                    f"shapes= has {len(specs)} specs for {len(args)} positional arguments. Give one for each, "
                    "with None where no size has a name."
                )
            by_name = dict(zip(names, specs))
        return tuple(specs[: len(args)]), {name: by_name.get(name) for name in kwargs}

    def texts(self, arguments: Skeleton) -> list[str | None]:
        """The spec of each array."""
        if arguments not in self._texts:
            given = arguments.structure.unflatten([0] * arguments.structure.num_leaves)
            specs = self._by_argument(*given)
            try:
                found = _spread(specs, given)
            except ValueError as error:
                raise self._refuse(f"each spec in shapes= must be a prefix of its argument's tree. {error}") from None
            self._texts = {arguments: arguments.at_arrays(found)}
        return self._texts[arguments]

    def match(self, arguments: Skeleton, types: Sequence[ArrayType]) -> Named:
        """A name whose value is zero is no symbol in this call, as an empty array needs a trace of its own."""
        texts, shapes = self.texts(arguments), []

        def argument(position: int) -> str:
            return f"{argument_paths(self.function, arguments)[position]} is {types[position]}"

        for position, (text, type) in enumerate(zip(texts, types)):
            try:
                shapes.append(type.shape if text is None else parse_shape(text, self.scope, type.shape))
            except ValueError as error:
                raise self._refuse(f"{argument(position)}, which does not fit shapes=: {error}") from None
        axes = [
            (n, *pair) for n, text in enumerate(texts) if text is not None for pair in zip(shapes[n], types[n].shape)
        ]
        axes = [(n, spec, size) for n, spec, size in axes if spec is not size]
        values = solve([(spec, size) for _, spec, size in axes if isinstance(spec, Size)])
        for position, spec, size in axes:
            if unknown := sorted(s.text for s in getattr(spec, "symbols", ()) if s not in values):
                raise self._refuse(f"no argument gives the value of {unknown[0]} in {spec}. Use it alone on some axis.")
            if substituted(spec, values) != size or any(values[s] < 0 for s in getattr(spec, "symbols", ())):
                origins = {s: n for n, own, _ in axes[::-1] for s in getattr(own, "symbols", ())}
                sources = [
                    f" {s.text} is {values[s]}, as {argument(origins[s])}."
                    for s in sorted(getattr(spec, "symbols", ()), key=lambda symbol: symbol.order)
                    if origins[s] != position or spec is of_atom(s)
                ]
                raise self._refuse(
                    f"{argument(position)}, but its spec in shapes= is {texts[position]!r}, and {size} is not "
                    f"{spec}.{''.join(sources)} Change the argument or the spec."
                )
        empty = {symbol: 0 for symbol, value in values.items() if value == 0}
        named = tuple(type.with_shape(substituted(shape, empty)) for type, shape in zip(types, shapes))
        return Named(named, {symbol.text: value for symbol, value in values.items() if symbol not in empty})
