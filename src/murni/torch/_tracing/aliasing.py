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
