"""Defining a new primitive operation from a NumPy function."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from murni import lax
from murni.core import dtypes, primitive
from murni.core.array import Array, NumpyArray, as_array
from murni.core.errors import VerificationError
from murni.core.lists import drop, keep, merge
from murni.core.primitive import Linear
from murni.core.source import at, user_source
from murni.core.types import ArrayType
from murni.primitives.base import Batched
from murni.primitives.control import stacked
from murni.primitives.effects import whole_factors
from murni.primitives.shapes import instantiate
from murni.transforms.shapes import describe

__all__ = ["Linear", "Primitive"]

Rule = Callable[..., Any]
_numbers = itertools.count()


class Primitive:
    """An operation that NumPy code computes. Call it with arrays, and with hashable parameters as keywords.

    `evaluate(*arrays, **params)` computes on read-only NumPy arrays, and must have no side effects.
    `shape(*structs, **params)` maps each operand's ShapeDtypeStruct to the result's. With `multiple`, every result,
    tangent and cotangent is a sequence. That is enough for `jit`, whose code calls back into Python, and for `vmap`,
    which loops. The `def...` decorators add derivatives and speed.
    """

    def __init__(self, name: str, evaluate: Rule, shape: Rule, *, multiple: bool = False) -> None:
        self.name, self._function, self._shape, self._multiple = name, evaluate, shape, multiple
        self._primitive = primitive.Primitive(
            f"{name}#{next(_numbers)}",  # Never the name of another primitive.
            infer=self._infer,
            evaluate=self._evaluate,
            jvp=functools.partial(self._missing, "jvp"),
            transpose=functools.partial(self._missing, "transpose"),
            batch=self._loop,
            factors=whole_factors(self._infer),
            multiple=True,
            on_host=True,
            has_fixed_width=True,
        )

    def __call__(self, *operands: Any, **params: Any) -> Any:
        return self._public(self._primitive.bind(*map(as_array, operands), **params))

    def __repr__(self) -> str:
        return f"<primitive {self.name}>"

    def defjvp(self, rule: Rule) -> Rule:
        """`rule(primals, tangents, **params)` gives (result, tangent). Integer operands have the tangent None."""

        def jvp(primals: Sequence[Array], tangents: Sequence[Array | None], **params: Any) -> tuple[Any, Any]:
            types = self._infer(*(x.type for x in primals), **params)
            result, tangent = rule(
                tuple(primals), tuple(map(_materialised, tangents, (x.type for x in primals))), **params
            )
            moved = self._checked("jvp", self._listed(tangent), types)
            return self._checked("jvp", self._listed(result), types), list(map(_if_inexact, moved, types))

        self._primitive.define(jvp=jvp)
        return rule

    def deftranspose(self, rule: Rule) -> Rule:
        """For reverse mode, if the jvp applies this primitive to tangents.

        `rule(cotangent, *operands, **params)` gives a cotangent for each `Linear` operand, and None for the others.
        """

        def transpose(cotangents: Sequence[Array | None], *operands: Any, **params: Any) -> list[Any]:
            types = [x.type for x in operands]
            given = list(map(_materialised, cotangents, self._infer(*types, **params)))
            return self._checked("transpose", rule(self._public(given), *operands, **params), types)

        self._primitive.define(transpose=transpose)
        return rule

    def defbatch(self, rule: Rule) -> Rule:
        """`rule(operands, batched, **params)` gives a whole batch: the first axis of results and flagged operands."""

        def batch(operands: Sequence[Array], batched: Batched, **params: Any) -> tuple[list[Any], list[bool]]:
            examples = [x.type.with_shape(x.shape[flag:]) for x, flag in zip(operands, batched)]
            types = [stacked(type, batched.size) for type in self._infer(*examples, **params)]
            results = self._checked("batch", self._listed(rule(tuple(operands), tuple(batched), **params)), types)
            return results, [True] * len(results)

        self._primitive.define(batch=batch)
        return rule

    def defexpand(self, rule: Rule) -> Rule:
        """`rule(*operands, **params)` is the same operation in Murni's functions, which `jit` compiles in its place."""

        def expand(*operands: Array, **params: Any) -> Any:
            if (result := rule(*operands, **params)) is NotImplemented:
                return result
            return self._checked("expand", self._listed(result), self._infer(*(x.type for x in operands), **params))

        self._primitive.define(expand=expand)
        return rule

    def _listed(self, result: Any) -> list[Any]:
        return list(result) if self._multiple else [result]

    def _public(self, results: Sequence[Any]) -> Any:
        return tuple(results) if self._multiple else results[0]

    def _checked(self, rule: str, values: Any, types: Sequence[ArrayType]) -> list[Any]:
        arrays = [None if value is None else as_array(value) for value in values]
        if len(arrays) != len(types) or any(
            x is not None and x.type.strong is not t.strong for x, t in zip(arrays, types)
        ):
            found = [None if x is None else x.type for x in arrays]
            raise VerificationError(
                f"The {rule} rule of {self.name} gave {found}, not {list(types)}.{at(user_source())}"
            )
        return arrays

    def _infer(self, *types: ArrayType, **params: Any) -> list[ArrayType]:
        results = self._listed(self._shape(*map(describe, types), **params))
        return [ArrayType(result.shape, dtypes.explicit(result.dtype)) for result in results]

    def _evaluate(self, *buffers: NumpyArray, **params: Any) -> list[NumpyArray]:
        types = self._infer(*(ArrayType(buffer.shape, buffer.dtype) for buffer in buffers), **params)
        protected = [np.broadcast_to(buffer, buffer.shape) for buffer in buffers]  # Read-only views.
        results = [np.asarray(result) for result in self._listed(self._function(*protected, **params))]
        if [x.shape for x in results] != [type.shape for type in types] or not all(
            np.can_cast(x.dtype, dtypes.computed_in(type.dtype), "same_kind") for x, type in zip(results, types)
        ):
            found = ", ".join(f"{x.dtype}{list(x.shape)}" for x in results)
            raise VerificationError(
                f"{self.name} computed [{found}], but its shape rule says {types}. Make them agree."
            )
        return [np.array(x, type.dtype, order="C") for x, type in zip(results, types)]

    def _loop(self, operands: Sequence[Array], batched: Batched, **params: Any) -> tuple[list[Array], list[bool]]:
        shared = drop(operands, batched)
        results = lax.map(
            lambda own: self._primitive.bind(*merge(batched, own, shared), **params), keep(operands, batched)
        )
        return results, [True] * len(results)

    def _missing(self, rule: str, /, *_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"{self.name} has no {rule} rule. Give it one with def{rule}.{at(user_source())}")


def _if_inexact(tangent: Array | None, type: ArrayType) -> Array | None:
    return tangent if dtypes.is_inexact(type.dtype) else None


def _materialised(tangent: Array | None, type: ArrayType) -> Array | None:
    return instantiate(tangent, type) if dtypes.is_inexact(type.dtype) else None
