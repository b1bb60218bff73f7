"""Tracing two calls in a row, to tell a cache from state that carries data from one call into the next."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from murni.torch._tracing.capturing import capture
from murni.torch._tracing.exporting import Exported, Exporter
from murni.torch._tracing.repeats import MARK


def _memory(node: torch.fx.Node) -> set[Any]:
    """Its storages, so that a write through a view reaches the base, and the node itself for a number."""
    tensors = [x for x in tree_leaves(node.meta.get("val")) if isinstance(x, torch.Tensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors} or {node}


def _operands(node: torch.fx.Node) -> list[torch.fx.Node]:
    """Those whose numbers it reads, and not just their sizes or dtypes."""
    name, _, overload = getattr(node.target, "__name__", "").partition(".")
    if name.startswith(("new_", "_assert")) or name.endswith("_like"):
        return []
    return (
        node.all_input_nodes[:1]
        if name.endswith("_as") or (name, overload) == ("to", "other")
        else node.all_input_nodes
    )


def _is_random(node: torch.fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _dependents(sources: Iterable[torch.fx.Node], nodes: Sequence[torch.fx.Node]) -> list[torch.fx.Node]:
    reached, found = set[Any]().union(*map(_memory, sources)), []
    for node in nodes:
        if any(not reached.isdisjoint(_memory(x)) for x in _operands(node)):
            reached |= _memory(node)
            found.append(node)
    return found


def _steps(inputs: Sequence[torch.fx.Node], nodes: Sequence[torch.fx.Node]) -> list[Any]:
    """What a call does to its inputs: each operator whose result is used, with its constants."""
    used = (node for node in _dependents(inputs, nodes) if node.users)
    return [(node.target, repr(torch.fx.map_arg((node.args, node.kwargs), lambda _: None))) for node in used]


def second_call_differs(exporter: Exporter, tensors: list[torch.Tensor]) -> bool:
    """Whether a call reads what the one before it made of its inputs or drew at random, or takes other steps."""
    module, count = exporter.members.root, len(tensors)

    def twice(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        buffers = {part: {k: x for k, x in part._buffers.items() if x is not None} for part in module.modules()}
        results = exporter.run(tensors[:count])[1]
        for part, entries in buffers.items():
            part._buffers.update(entries)
        MARK([], 0)
        return results + exporter.run(tensors[count:])[1]

    try:
        program = exporter.program(twice, tensors * 2)
    except Exception:
        capture(exporter)  # If one call fails too, that is the fault to name.
        return True
    members, stored = exporter.members, Exported(program, []).placeholders()
    inputs = [node for node, x in stored.items() if x is None]
    weights = [
        n for n, x in stored.items() if x is not None and (members.holder(module, x) or members.attribute_holder(x))
    ]
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    middle = next((place for place, node in enumerate(nodes) if node.target is MARK), 0)
    first, second, draws = nodes[:middle], nodes[middle:], list(filter(_is_random, nodes[:middle]))
    made = [*inputs[:count], *draws, *_dependents([*inputs[:count], *draws], first)]
    carried = set[Any]().union(*map(_memory, made)).difference(*map(_memory, weights))  # Buffers are explicit state.
    if any(not carried.isdisjoint(_memory(x)) for node in second for x in _operands(node)):
        return True
    results = program.graph.output_node().args[0]
    if any(not carried.isdisjoint(_memory(x)) for x in results[len(results) // 2 :]):
        return True
    return _steps(inputs[:count], first) != _steps(inputs[count:], second)
