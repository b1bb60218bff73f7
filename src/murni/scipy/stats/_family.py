"""Turns the formulas of a distribution in its standard form into a module with SciPy's functions."""

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from murni.core import dtypes
from murni.core.array import Array
from murni.numpy._promotion import promote_inexact
from murni.primitives.base import broadcast_shapes
from murni.primitives.elementwise import convert
from murni.primitives.shapes import broadcast_to
from murni.primitives.transcendental import exp, log

Formula = Callable[..., Array]

_MEANINGS = {
    "pdf": "The density",
    "logpdf": "The logarithm of the density",
    "pmf": "The probability",
    "logpmf": "The logarithm of the probability",
    "cdf": "The distribution function",
    "logcdf": "The logarithm of the distribution function",
    "sf": "The survival function, 1 - cdf,",
    "logsf": "The logarithm of the survival function",
    "ppf": "The inverse of the distribution function",
    "isf": "The inverse of the survival function",
    "entropy": "The entropy, in nats,",
}


def module(name: str, title: str, **functions: Formula) -> ModuleType:
    """The importable submodule `name` of this package."""
    made = ModuleType(f"{__package__}.{name}", f"The {title} distribution.")
    for kind, function in functions.items():
        function.__name__, function.__qualname__, function.__module__ = kind, kind, made.__name__
        function.__doc__ = function.__doc__ or f"{_MEANINGS[kind]} of the {title} distribution."
    vars(made).update(functions, __all__=sorted(functions))
    sys.modules[made.__name__] = made
    return made


def _public(formula: Formula, required: Sequence[str], **defaults: int) -> Formula:
    """A function with these parameters, which promotes them all to one floating dtype."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(name, kind) for name in required]
    signature = inspect.Signature(parameters + [inspect.Parameter(n, kind, default=v) for n, v in defaults.items()])

    def function(*args: Any, **kwargs: Any) -> Array:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return formula(*promote_inexact(*bound.args))

    function.__signature__ = signature  # type: ignore[attr-defined]
    return function


def _at_least_default(inverse: Formula) -> Formula:
    """An inverse function that computes in the default float type if its level is float32."""

    @functools.wraps(inverse)
    def function(q: Any, *args: Any, **kwargs: Any) -> Array:
        (q,) = promote_inexact(q)
        widens = q.dtype == dtypes.float32 != dtypes.default_float()
        return inverse(convert(q, dtypes.float64) if widens else q, *args, **kwargs)

    return function


def exponential(formula: Formula) -> Formula:
    return lambda *operands: exp(formula(*operands))


def mirrored(formula: Formula) -> Formula:
    return lambda z, *shapes: formula(-z, *shapes)


def _located(kind: str, standard: Formula) -> Formula:
    def formula(x: Array, *parameters: Array) -> Array:
        *shapes, loc, scale = parameters
        if kind in ("ppf", "isf"):
            return standard(x, *shapes) * scale + loc
        value = standard((x - loc) / scale, *shapes)
        return value - log(scale) if kind == "logpdf" else value / scale if kind == "pdf" else value

    return formula


def _widened(formula: Formula, wide: bool) -> Formula:
    """`formula` in float64 if `wide`, and else in at least float32. Parameters keep their own, often small, shapes."""

    def run(*operands: Array) -> Array:
        dtype = operands[0].dtype
        working = dtypes.float64 if wide else dtypes.computed_in(dtype)
        if working == dtype:
            return formula(*operands)
        return convert(formula(*(convert(x, working) for x in operands)), dtype, all(x.type.weak for x in operands))

    return run


def continuous(
    name: str,
    title: str,
    shapes: Sequence[str] = (),
    level: str = "q",
    wide: bool = False,
    wide_inverses: bool = False,
    **standard: Formula,
) -> ModuleType:
    """A family with a location and a scale. `level` names the first parameter of its inverse functions.

    A `wide` one computes in float64, because its shapes magnify the rounding of the standardised point. With
    `wide_inverses`, the inverse functions compute in at least the default float type.
    """
    formulas = {kind: _located(kind, formula) for kind, formula in standard.items()}
    formulas.setdefault("pdf", exponential(formulas["logpdf"]))
    functions = {
        kind: _public(_widened(formula, wide), [level if kind in ("ppf", "isf") else "x", *shapes], loc=0, scale=1)
        for kind, formula in formulas.items()
    }
    if wide_inverses:
        functions |= {kind: _at_least_default(functions[kind]) for kind in ("ppf", "isf")}
    return module(name, title, **functions)


def discrete(name: str, title: str, shapes: Sequence[str], wide: bool = True, **standard: Formula) -> ModuleType:
    """A family with a location. A `wide` one computes in float64, because its terms grow with the counts and cancel."""

    def public(kind: str, formula: Formula) -> Formula:
        def located(*operands: Array) -> Array:
            first, *rest, loc = operands
            if kind == "entropy":
                return broadcast_to(formula(first, *rest), broadcast_shapes(first.shape, loc.shape))
            return formula(first, *rest) + loc if kind == "ppf" else formula(first - loc, *rest)

        first = {"entropy": [], "ppf": ["q"]}.get(kind, ["k"])
        return _public(_widened(located, wide), [*first, *shapes], loc=0)

    standard["pmf"] = exponential(standard["logpmf"])
    return module(name, title, **{kind: public(kind, formula) for kind, formula in standard.items()})
