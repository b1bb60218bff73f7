"""The operators that give a view or a copy, as their operand's strides allow."""

from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "view_as", "reshape_as", "ravel", "_unsafe_view"}
UNCHANGED = {"alias", "contiguous", "to", "type_as", "detach", "dropout", "feature_dropout", "lift_fresh"}


def shares_memory(x: Any, y: Any) -> bool:
    if not isinstance(x, torch.Tensor) or not isinstance(y, torch.Tensor):
        return False
    return StorageWeakRef(x.untyped_storage()) == StorageWeakRef(y.untyped_storage())


def copies_where_it_must(operator: Any) -> bool:
    return isinstance(operator, torch._ops.OpOverload) and operator.overloadpacket.__name__ in UNCHANGED | RESHAPES


def operand_of(node: Any) -> Any:
    """The fake tensor that a node took as its first operand when it was traced."""
    return node.meta["operand"] if "operand" in node.meta else node.args[0].meta.get("val")


def remember_operands(module: torch.fx.GraphModule) -> None:
    """Before nodes are copied or given other inputs, whose fake tensors have other memory."""
    for part in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in (node for node in part.graph.nodes if copies_where_it_must(node.target)):
            node.meta["operand"] = operand_of(node)
