"""`custom_jvp` and `custom_vjp`: functions whose derivatives their author supplies."""

import copy
import dataclasses
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

from murni.core import dtypes, settings, tree
from murni.core.array import Array
from murni.core.lists import cut, drop, keep, merge, present, spread
from murni.core.primitive import context
from murni.core.skeleton import Skeleton, split
from murni.core.tracing import Tracer
from murni.core.types import ArrayType
from murni.primitives.axes import axis_index, matched
from murni.transforms.arguments import Function, Selection, name_of, user_facing, with_attributes
from murni.transforms.autodiff.forward import Tangents
from murni.transforms.autodiff.gradients import internal_tangents, public_tangent
from murni.transforms.custom.custom_calls import CustomCall, Renaming, RenamingTrace, pullback_p
from murni.transforms.guards.closures import traced_captures


class SymbolicZero:
    """With `symbolic_zeros=True`, a rule gets this in place of a tangent or cotangent that is known to be zero."""

    def __init__(self, aval: ArrayType) -> None:
        self.aval, self.shape, self.dtype = aval, aval.shape, aval.dtype


@dataclasses.dataclass
class CustomVJPPrimal:
    """With `symbolic_zeros=True`, the forward rule gets each argument as this pair."""

    value: Any
    perturbed: bool


class _Invocation:
    """One call's arguments as a flat list. Traced values in the arguments that are not differentiated come first."""

    out: Skeleton | None = None
    out_types: list[ArrayType]

    def __init__(self, owner: "_Customised", args: Sequence[Any]) -> None:
        self.owner = owner
        self.manual = [axis for axis in settings.current().manual if axis.name is not None]
        self.is_fixed = list(owner.nondiff.map(lambda _: True, lambda _: False, args, {})[0])
        self.fixed_leaves, self.fixed_structure = tree.flatten(keep(args, self.is_fixed))
        self.is_traced = [isinstance(leaf, Tracer) for leaf in self.fixed_leaves]
        arrays, self.skeleton = split(tuple(drop(args, self.is_fixed)))
        self.types, self.count = [array.type for array in arrays], sum(self.is_traced)
        self.operands = keep(self.fixed_leaves, self.is_traced) + arrays

    def structure_ids(self) -> tuple[Any, ...]:
        """All but the operands. Static leaves go by identity, as they need not be hashable."""
        statics = [*drop(self.fixed_leaves, self.is_traced), *(static.value for _, static in self.skeleton.statics)]
        return self.fixed_structure, self.skeleton.structure, *self.is_traced, *map(id, statics)

    def fixed(self, operands: Sequence[Array]) -> list[Any]:
        return self.fixed_structure.unflatten(merge(self.is_traced, operands, drop(self.fixed_leaves, self.is_traced)))

    def resized(self, operands: Sequence[Array]) -> "_Invocation":
        """A call that was traced with symbolic sizes may be differentiated with others in their place."""
        types = [x.type for x in operands[self.count :]]
        if not any(old.is_symbolic and old.shape != new.shape for old, new in zip(self.types, types)):
            return self
        twin = copy.copy(self)
        twin.types, twin.out = types, None
        return twin

    def arguments(self, operands: Sequence[Any]) -> list[Any]:
        return merge(self.is_fixed, self.fixed(operands), self.skeleton.fill(operands[self.count :]))

    def results(self, value: Any) -> list[Array]:
        """Flatten what the function or a rule returned, which must agree with what the other did."""
        arrays, skeleton = split(value)
        found = [array.type.strong for array in arrays]
        if self.out is not None and (skeleton.structure, found) != (self.out.structure, self.out_types):
            raise TypeError(
                f"The derivative rule of {name_of(self.owner.fun)} returned {skeleton.fill(found)}, but the function "
                f"returns {self.out.fill(self.out_types)}. Make their structures, shapes and dtypes equal."
            )
        self.out, self.out_types = skeleton, found
        return arrays

    def public(self, skeleton: Skeleton, types: Sequence[ArrayType], tangents: Tangents) -> Any:
        symbolic = self.owner.symbolic_zeros
        leaves = [
            SymbolicZero(type) if symbolic and t is None else public_tangent(t, type)
            for t, type in zip(tangents, types)
        ]
        return skeleton.fill(leaves, keep_statics=False)

    def pair(self, returned: Any, what: str) -> Any:
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise TypeError(f"The rule of {name_of(self.owner.fun)} must return a pair {what}, not {returned!r:.80}.")
        return returned


class _Customised:
    symbolic_zeros = False

    def __init__(
        self, fun: Function, nondiff_argnums: Sequence[int] = (), nondiff_argnames: Sequence[str] = ()
    ) -> None:
        functools.update_wrapper(self, fun, updated=())
        self.fun, self.nondiff = fun, Selection(fun, nondiff_argnums, nondiff_argnames)
        self.nondiff_argnums = tuple(sorted(self.nondiff.positions))
        with_attributes(self, fun)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    @functools.cached_property
    def _signature(self) -> inspect.Signature | None:
        try:
            return inspect.signature(self.fun)
        except (TypeError, ValueError):
            return None

    def _positional(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Sequence[Any]:
        """All arguments by position, defaults included, as the rules receive them."""
        if not kwargs and (self._signature is None or len(args) >= len(self._signature.parameters)):
            return args
        bound = inspect.signature(self.fun).bind(*args, **kwargs)
        bound.apply_defaults()
        if kwargs.keys() & bound.kwargs.keys():
            raise TypeError(f"{name_of(self.fun)} has a custom derivative, so it cannot take keyword-only arguments.")
        return bound.args

    def _jvp(self, call: _Invocation, primals: Sequence[Array], tangents: Tangents, renaming: Renaming) -> Any:
        raise NotImplementedError

    @user_facing
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = _Invocation(self, self._positional(args, kwargs))

        def function(*operands: Array) -> list[Array]:
            for axis in call.manual:  # The rule may use an axis that the function does not, so its map must see this.
                axis_index(axis.name)
            return call.results(self.fun(*call.arguments(operands)))

        flat = CustomCall(
            function,
            lambda primals, *rest: self._jvp(call.resized(primals), primals, *rest),
            lambda: traced_captures(*(vars(self).get(rule) for rule in ("jvp", "fwd", "bwd"))),
            lambda: (id(self), call.structure_ids()),
        )
        results = context.trace.process_custom(flat, call.operands)
        assert call.out is not None
        return call.out.fill(results)


class custom_jvp(_Customised):
    """A function whose forward derivative is given by `defjvp`. Reverse mode transposes that."""

    jvp: Function | None = None

    def defjvp(self, jvp: Function, symbolic_zeros: bool = False) -> Function:
        """Set the rule: `jvp(*nondiff_args, primals, tangents)` returns (result, tangent of the result)."""
        self.jvp, self.symbolic_zeros = jvp, symbolic_zeros
        return jvp

    def defjvps(self, *jvps: Function | None) -> None:
        """Set one rule for each argument: `jvp(tangent, result, *primals)` is that argument's share."""
        if self.nondiff:
            raise TypeError("defjvps cannot be used with nondiff_argnums. Use defjvp.")

        def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
            result = self(*primals)
            shares = [rule(t, result, *primals) for rule, t in zip(jvps, tangents) if rule]
            return result, tree.tree_map(lambda *terms: sum(terms[1:], terms[0]), *shares) if shares else None

        self.defjvp(jvp)

    def _jvp(self, call: _Invocation, primals: Sequence[Array], tangents: Tangents, renaming: Renaming) -> Any:
        if self.jvp is None:
            raise AttributeError(f"No JVP is defined for the custom_jvp function {name_of(self.fun)}. Use defjvp.")
        given = call.public(call.skeleton, call.types, tangents[call.count :])
        returned = self.jvp(*call.fixed(primals), call.skeleton.fill(primals[call.count :]), given)
        value, tangent = call.pair(returned, "(result, tangent)")
        results = call.results(value)
        assert call.out is not None
        return results, internal_tangents(call.out, call.out_types, tangent, f"tangent from {name_of(self.jvp)}")


class custom_vjp(_Customised):
    """A function whose reverse derivative is given by `defvjp`."""

    fwd: Function | None = None
    bwd: Function | None = None

    def defvjp(self, fwd: Function, bwd: Function, symbolic_zeros: bool = False, optimize_remat: bool = False) -> None:
        """Set the rules. `fwd(*args)` returns (result, residuals); `bwd(*nondiff_args, residuals, cotangent)`
        returns a tuple with a cotangent, or None, for each other argument.

        `optimize_remat` needs no action: the compiler always prunes residuals that nothing reads.
        """
        self.fwd, self.bwd, self.symbolic_zeros = fwd, bwd, symbolic_zeros

    def _jvp(self, call: _Invocation, primals: Sequence[Array], tangents: Tangents, renaming: Renaming) -> Any:
        if self.fwd is None or (bwd := self.bwd) is None:
            raise AttributeError(f"No VJP is defined for the custom_vjp function {name_of(self.fun)}. Use defvjp.")
        moving, own = present(tangents[call.count :]), primals[call.count :]
        marked = [CustomVJPPrimal(*pair) for pair in zip(own, moving)] if self.symbolic_zeros else own
        value, saved = call.pair(self.fwd(*call.arguments([*primals[: call.count], *marked])), "(result, residuals)")
        results, (leaves, structure) = call.results(value), tree.flatten(saved)
        is_array = [isinstance(leaf, Array) for leaf in leaves]
        others, stale = drop(leaves, is_array), [old for old, _ in renaming]
        floating = [dtypes.is_inexact(type.dtype) for type in call.out_types]
        places = [axis_index(axis.name) for axis in call.manual]
        likes = [keep(own, moving), keep(results, floating), places] if places else [[], [], []]

        def backward(residuals: Sequence[Array], cotangents: Tangents) -> Tangents:
            assert call.out is not None
            fixed, captured, inputs, outputs, _, arrays = cut(residuals, call.count, len(stale), *map(len, likes))
            # In `shard_map` the rule gets and gives the whole cotangent of what does not vary, not a share of it.
            cotangents = matched(cotangents, outputs, call.manual, "sum")
            with RenamingTrace(list(zip(stale, captured))) as trace:
                cotangent = call.public(call.out, call.out_types, spread(floating, cotangents))
                returned = bwd(*call.fixed(fixed), structure.unflatten(merge(is_array, arrays, others)), cotangent)
                if not isinstance(returned, tuple | list) or len(returned) != len(call.skeleton.structure.subtrees):
                    raise TypeError(f"{name_of(bwd)} must return a tuple with one cotangent for each argument.")
                what = f"cotangent from {name_of(bwd)}"
                found = internal_tangents(call.skeleton, call.types, returned, what, from_rule=True)
                shares = keep(trace.renamed(found), moving)
            return matched(shares, inputs, call.manual, "share if whole")

        residuals = [*primals[: call.count], *(new for _, new in renaming)]
        residuals += [*(x for group in likes for x in group), *keep(leaves, is_array)]
        params = {"backward": backward, "residuals": len(residuals), "types": tuple(keep(call.out_types, floating))}
        if not any(moving):
            return results, [None] * len(results)
        return results, spread(floating, pullback_p.bind(*residuals, *keep(tangents[call.count :], moving), **params))
