"""Turning one ATen operator into pure steps: in-place ones and views by their meaning, unknown ones by decomposing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from murni.torch import aten
from murni.torch._program import Problem, Value
from murni.torch._tracing.building import SYMBOLIC, Builder
from murni.torch._tracing.capturing import expression_of
from murni.torch._tracing.shims import MEANINGS
from murni.torch._tracing.spelling import FULL, Arguments, spell, subscript
from murni.torch._tracing.variables import Stored, Variable, View, current

_ATEN = torch.ops.aten
_INDEXING = (_ATEN.slice.Tensor, _ATEN.select.int, _ATEN.unsqueeze.default)
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "view_as", "reshape_as", "ravel", "_unsafe_view"}
_UNCHANGED = {"alias", "contiguous", "to", "type_as", "detach", "dropout", "feature_dropout", "lift_fresh"}
_PURE_NAMES = {"normal": "normal_functional", "__iand_": "__and__", "__ior_": "__or__", "__ixor_": "__xor__"}
_core_decompositions = functools.cache(core_aten_decompositions)


class Operators:
    def __init__(self, builder: Builder, fake_mode: Any) -> None:
        self.builder, self.fake_mode = builder, fake_mode
        self._decomposing: list[Any] = []

    def apply(self, operator: Any, args: Sequence[Any], kwargs: Arguments, example: Any) -> Any:
        """The variable, the list of variables or the number that `operator` gives."""
        operator = MEANINGS.get(str(operator), operator)
        schema = operator._schema.arguments
        arguments = {a.name: kwargs.get(a.name, a.default_value) for a in schema} | dict(
            zip((a.name for a in schema), args)
        )
        if operator in (_ATEN.item.default, _ATEN._local_scalar_dense.default) and isinstance(example, SYMBOLIC):
            scalar = self.builder.emit(
                "lax.stop_gradient(_0.reshape(()))", args[0].read(), example=expression_of(example)
            )
            self.builder.scalars[expression_of(example)] = scalar
        if operator is _ATEN._assert_async.msg:
            self.builder.effect(
                "murni.check(_0 != 0, _1)", args[0].read(), args[1].replace("{", "{{").replace("}", "}}")
            )
        written = [a.name for a in schema if a.alias_info and a.alias_info.is_write and arguments[a.name] is not None]
        if not written and not any(isinstance(x, torch.Tensor) for x in tree_leaves(example)):
            return example  # Sizes are found again from their expressions, and assertions about them are conditions.
        if self._has_shape_from_data(operator, arguments, example):
            return self._failed(
                Problem(f"{operator}, whose result's shape comes from the data", True), arguments, example
            )
        if arguments.get("running_mean") is not None and arguments.get("training", arguments.get("use_input_stats")):
            if "functional" not in str(operator):
                return self._with_statistics(operator, arguments, example)
        elif written:
            return self._in_place(operator, arguments, written, example)
        return self._pure(operator, arguments, example)

    def _has_shape_from_data(self, operator: Any, arguments: Arguments, example: Any) -> bool:
        sizes = [a.name for a in operator._schema.arguments if "int" in str(a.type)]
        given = [x for name in sizes for x in tree_leaves(arguments[name]) if isinstance(x, SYMBOLIC)]
        earlier = [x.example for x in tree_leaves(arguments) if isinstance(x, Variable)]
        shapes = [
            [size for x in tree_leaves(tensors) if isinstance(x, torch.Tensor) for size in x.shape]
            for tensors in (earlier, example)
        ]
        return not free_unbacked_symbols(shapes[0]) and bool(
            free_unbacked_symbols(shapes[1] + given * (operator is not _ATEN.select.int))
        )

    def _variables(self, value: Value) -> Any:
        if isinstance(value.example, tuple | list):
            return [Variable(item.example, item) if item else None for item in self.builder.items(value).values()]
        return Variable(value.example, value)

    def _failed(self, problem: Problem, arguments: Any, example: Any) -> Any:
        operands = [x.read() for x in tree_leaves(arguments) if isinstance(x, Variable)]
        return self._variables(self.builder.emit("", operands, example=example, problem=problem))

    def unsupported(self, operator: Any, arguments: Any, example: Any) -> Any:
        return self._failed(Problem(str([*self._decomposing, operator][0])), arguments, example)

    def _pure(self, operator: Any, arguments: Arguments, example: Any) -> Any:
        if aten.lookup(operator) is None:
            return self._decomposed(operator, arguments, example)
        name, base = next(iter(arguments.items()), (None, None))
        if "as_strided" in str(operator) and not _fills_its_memory(base.example):
            return self._failed(
                Problem(f"{operator} of a view; call .contiguous() or .clone() first"), arguments, example
            )
        if operator in _INDEXING and base.example.ndim + (operator is _ATEN.unsqueeze.default):
            return self._indexed(operator, base, arguments, example)
        first = example[0] if isinstance(example, tuple | list) and example else example
        if not isinstance(base, Variable) or not _may_share(operator, base.example, first):
            result = spell(self.builder, operator, current(arguments), example)
            return self._variables(result) if isinstance(example, tuple | list) else Variable(example, result)

        @functools.cache
        def parts(value: Value) -> list[Value]:
            result = spell(self.builder, operator, current(arguments) | {str(name): value}, example)
            return self.builder.tensors(result) if isinstance(example, tuple | list) else [result]

        if operator is not _ATEN.alias.default and parts(base.read()) == [base.read()] and first is example:
            return base

        def view(place: int, example: Any) -> View:
            get = lambda value: parts(value)[place]  # noqa: E731
            return View(base, example, get, functools.partial(self._put, operator, arguments, get))

        return [view(*pair) for pair in enumerate(example)] if isinstance(example, tuple | list) else view(0, example)

    def _put(self, operator: Any, arguments: Arguments, get: Callable[[Value], Value], old: Value, new: Value) -> Value:
        """The base of a view, after the view has become `new`."""
        name, emit, example = operator.overloadpacket.__name__, self.builder.emit, old.example
        if name in _UNCHANGED:
            return new
        if name in _RESHAPES:
            return emit("_0.reshape(_1)", new, tuple(example.shape), example=example)
        if name in ("transpose", "t", "permute"):
            order = [axis % example.ndim for axis in arguments.get("dims", ())]
            inverse = arguments | {"self": new, "dims": sorted(range(len(order)), key=order.__getitem__)}
            return spell(self.builder, operator, inverse, example)
        places = get(emit("jnp.arange(_0.size).reshape(_0.shape)", old, example=example))
        return emit("_0.ravel().at[_1].set(_2).reshape(_0.shape)", old, places, new, example=example)

    def _indexed(self, operator: Any, base: Variable, arguments: Arguments, example: Any) -> Variable:
        """Slices, selections and new axes. Those of one line become one NumPy index."""
        builder, is_new_axis = self.builder, operator is _ATEN.unsqueeze.default
        axis, entry = arguments["dim"] % (base.example.ndim + is_new_axis), arguments.get("index")
        if operator is _ATEN.slice.Tensor:
            start, end, step = (arguments[name] for name in ("start", "end", "step"))
            bounds = [
                None if type(x) is int and is_default(x) else x
                for x, is_default in ((start, (0).__eq__), (end, (2**62).__lt__), (step, (1).__eq__))
            ]
            if all(bound is None for bound in bounds):
                return base
            entry = slice(*bounds)
        entries: list[Any] = [FULL] * base.example.ndim
        if isinstance(base, View) and base.entries is not None and base.frames == builder.frames:
            places = [place for place, e in enumerate(base.entries) if e is None or isinstance(e, slice)]
            place = [*places, len(base.entries)][axis]
            if is_new_axis or base.entries[place] is FULL:
                base, entries, axis = base.base, list(base.entries), place
        entries[axis : axis + (not is_new_axis)] = [entry]
        index = subscript(entries)
        view = View(
            base,
            example,
            lambda value: builder.emit("_0[_1]", value, index, example=example),
            lambda old, new: builder.emit("_0.at[_1].set(_2)", old, index, new, example=old.example),
        )
        view.entries, view.frames = entries, builder.frames
        return view

    def _in_place(self, operator: Any, arguments: Arguments, written: list[str], example: Any) -> Any:
        target, pure = arguments[written[0]], _without_writing(operator, written[0])
        if len(written) > 1 or pure is None or not isinstance(target, Variable):
            self.builder.effect("", problem=Problem(f"{operator}, which writes to its arguments"))
            return self.unsupported(operator, arguments, example) if example is not None else None
        arguments = {a.name: arguments.get(a.name, a.default_value) for a in pure._schema.arguments}
        if torch.Tag.inplace_view in operator.tags:
            return self._pure(pure, arguments, example)
        with self.fake_mode:  # Its dtype may differ from the target's.
            found = _called(pure, tree_map_only(Variable, lambda x: x.example, arguments))
        example = target.example
        value = self._pure(pure, arguments, found).read()
        if found.dtype != example.dtype:
            value = self.builder.emit("_0.astype(_1)", value, example.dtype, example=example)
        target.write(value)
        return target

    def _with_statistics(self, operator: Any, arguments: Arguments, example: Any) -> Any:
        """Norms update their running statistics in place, though their schemas do not say so."""
        if operator is _ATEN.instance_norm.default:
            return self._decomposed(operator, arguments, example)
        functional = _ATEN._native_batch_norm_legit_functional.default
        arguments = {a.name: arguments[a.name] for a in functional._schema.arguments}
        statistics = arguments["running_mean"], arguments["running_var"]
        whole = isinstance(example, torch.Tensor)
        results = self._pure(functional, arguments, (example if whole else example[0], *[statistics[0].example] * 4))
        for variable, result in zip(statistics, results[3:]):
            variable.write(result.read())
        return results[0] if whole else results[:3]

    def _decomposed(self, operator: Any, arguments: Arguments, example: Any) -> Any:
        is_composite = operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        function = (
            operator.decompose
            if is_composite
            else _core_decompositions().get(operator) or decomposition_table.get(operator)
        )
        if function is None or operator in self._decomposing:
            return self.unsupported(operator, arguments, example)
        self._decomposing.append(operator)
        try:
            with torch.inference_mode():  # Here composite operators reach a dispatch mode whole.
                return self.record(lambda arguments: _called(operator, arguments, function), arguments)
        except Exception:
            return self.unsupported(operator, arguments, example)
        finally:
            self._decomposing.pop()

    def record(self, function: Callable[..., Any], *args: Any, with_gradients: bool = False) -> Any:
        """Run a function of tensors on the examples of variables, and apply each operator that it uses."""
        variables: dict[int, tuple[Any, Variable]] = {}
        operators = self

        def tensor_of(variable: Variable) -> torch.Tensor:
            tensor = variable.example.detach()
            tensor.requires_grad_(with_gradients and tensor.is_floating_point())
            variables[id(tensor)] = tensor, variable
            return tensor

        def variable_of(tensor: torch.Tensor) -> Variable:
            if id(tensor) in variables:
                return variables[id(tensor)][1]
            constant = getattr(tensor, "constant", tensor)
            return Stored(operators.builder, constant, tensor)

        class Recording(TorchDispatchMode):
            def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
                result = operator(*args, **(kwargs or {}))
                if operator is not torch.ops.prim.device.default:
                    found = operators.apply(
                        operator, *tree_map_only(torch.Tensor, variable_of, (args, kwargs or {})), result
                    )
                    variables.update({id(x): (x, v) for x, v in zip(tree_leaves(result), tree_leaves(found))})
                return result

        with self.fake_mode:
            tensors = tree_map_only(Variable, tensor_of, args)
            with Recording():
                result = function(*tensors)
        return tree_map_only(torch.Tensor, variable_of, list(result) if isinstance(result, tuple) else result)


def _called(operator: Any, arguments: Arguments, function: Callable[..., Any] | None = None) -> Any:
    schema = operator._schema.arguments
    keywords = {a.name: arguments[a.name] for a in schema if a.kwarg_only and arguments[a.name] is not None}
    return (function or operator)(*(arguments[a.name] for a in schema if not a.kwarg_only), **keywords)


def _fills_its_memory(x: torch.Tensor) -> bool:
    sizes = x.untyped_storage().nbytes(), x.numel() * x.element_size()
    return x.is_contiguous() and expression_of(sizes[0]).expand() == expression_of(sizes[1]).expand()


def _may_share(operator: Any, base: torch.Tensor, result: Any) -> bool:
    if not isinstance(result, torch.Tensor) or result.dtype != base.dtype:
        return False
    if operator.overloadpacket.__name__ in _UNCHANGED | _RESHAPES:  # These copy only where they must.
        return StorageWeakRef(base.untyped_storage()) == StorageWeakRef(result.untyped_storage())
    return bool(operator.is_view)


def _without_writing(operator: Any, written: str) -> Any:
    """The operator that returns what `operator` writes: `add.Tensor` for `add_.Tensor` and `add.out`."""
    name = operator.overloadpacket.__name__.removesuffix("_")
    packet = getattr(getattr(torch.ops, operator.namespace), _PURE_NAMES.get(name, name), None)
    wanted = [(a.name, str(a.type)) for a in operator._schema.arguments if not (a.name == written and a.kwarg_only)]
    for overload in (getattr(packet, title) for title in packet.overloads()) if packet else ():
        if [(a.name, str(a.type)) for a in overload._schema.arguments] == wanted and not overload._schema.is_mutable:
            return overload
    return None
