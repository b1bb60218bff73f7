"""Stand-ins for the parts of PyTorch that `torch.export` refuses, or ties to one size, for no reason of meaning."""

import contextlib
import math
import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.distributions import Geometric, constraints
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.overrides import TorchFunctionMode

from murni.torch._members import Members
from murni.torch._tracing import packing

_ATEN = torch.ops.aten
_LIBRARY = torch.library.Library("murni", "FRAGMENT")
# ATen's operator for each of the stand-ins, and for those of other libraries.
MEANINGS: dict[str, Any] = {"transformers.grouped_mm_fallback.default": torch.ops.aten._grouped_mm.default}
_VALIDATORS = {
    function.__code__
    for function in (Geometric.__init__, constraints.positive_definite.check, constraints.positive_semidefinite.check)
}
_INVALID = "A parameter of a distribution breaks its constraint, or a value lies outside its support."


def _stand_in(original: Any, shapes: Callable[..., Any]) -> Any:
    """An operator like `original`, whose results' shapes are found without a loop or a look at the data."""
    name = "_".join(str(original).split(".")[1:]).strip("_")
    signature = re.sub(r"\bint total_length", "SymInt total_length", str(original._schema).partition("(")[2])
    _LIBRARY.define(f"{name}({signature}")
    _LIBRARY.impl(name, original, "CPU")
    torch.library.register_fake(f"murni::{name}", shapes, lib=_LIBRARY)
    operator = getattr(torch.ops.murni, name).default
    MEANINGS[str(operator)] = original
    return operator


def _recurrent_shapes(x: torch.Tensor, hidden: Any, is_bidirectional: bool) -> tuple[torch.Tensor, ...]:
    states = [hidden] if isinstance(hidden, torch.Tensor) else hidden
    y = x.new_empty(*x.shape[:-1], states[0].shape[2] * (1 + is_bidirectional))
    return y, *(state.new_empty(state.shape) for state in states)


_RECURRENT = {  # For padded sequences, and for packed ones.
    getattr(torch, name): (
        _stand_in(getattr(_ATEN, name).input, lambda x, hidden, *rest: _recurrent_shapes(x, hidden, rest[-2])),
        _stand_in(getattr(_ATEN, name).data, lambda x, _, hidden, *rest: _recurrent_shapes(x, hidden, rest[-1])),
    )
    for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")
}
_PACKING = {
    torch._pack_padded_sequence: _stand_in(_ATEN._pack_padded_sequence.default, packing.packed_shapes),
    torch._pad_packed_sequence: _stand_in(_ATEN._pad_packed_sequence.default, packing.padded_shapes),
}


def _ctc_shapes(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    reduction = rest[4] if len(rest) > 4 else 1  # The dispatcher leaves out trailing defaults.
    return log_probs.new_empty(() if reduction else log_probs.shape[1:-1])


_CTC_LOSS = _stand_in(_ATEN.ctc_loss.Tensor, _ctc_shapes)


def _ctc_loss(log_probs: Any, targets: Any, *lengths: Any, blank: int, reduction: str, zero_infinity: bool) -> Any:
    """PyTorch's own makes a table whose width depends on the lengths."""
    lengths = tuple(x if isinstance(x, torch.Tensor) else torch._refs.tensor(x) for x in lengths)
    return _CTC_LOSS(log_probs, targets, *lengths, blank, ("none", "mean", "sum").index(reduction), zero_infinity)


def _batch_norm(x: torch.Tensor, mean: Any, variance: Any, **options: Any) -> torch.Tensor:
    """PyTorch's own asks whether a selection is empty, or in training has one value."""
    if options["training"]:
        torch._check(x.shape[0] * math.prod(x.shape[2:]) > 1)
        return torch.nn.functional.batch_norm(x, mean, variance, **options)
    operands = x, options["weight"], options["bias"], mean, variance, options["momentum"], options["eps"]
    return _ATEN._native_batch_norm_legit_no_training.default(*operands)[0]


def _is_said_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """nn.Transformer looks into its masks only to choose between equal kernels."""
    return is_causal is True


def _length(value: Any) -> Any:
    """Python's own `len` must give an int, which would fix the batch size."""
    return value.shape[0] if isinstance(value, torch.Tensor) and value.ndim else len(value)


def _validates(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether torch.distributions asks this only to raise an error if it is false."""
    if function is torch.Tensor.all and len(args) == 1 and not kwargs:
        return any(frame.f_code in _VALIDATORS for frame, _ in traceback.walk_stack(None))
    return function is torch._is_all_true


class _Substitutions(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.draw: torch.Tensor | None = None

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **(kwargs or {}))
        if function in _RECURRENT:
            return _RECURRENT[function][not isinstance(args[3], bool)](*args)
        if function in _PACKING:
            return _PACKING[function](*args)
        if (answer := packing.answer(function, args)) is not None:
            return answer
        if function is torch.as_tensor and isinstance(args[0], list) and torch.SymInt in map(type, args[0]):
            return torch._refs.tensor(*args, **(kwargs or {}))
        if function is torch.nn.functional.batch_norm and free_unbacked_symbols(args[0].shape):
            return _batch_norm(*args, **kwargs)
        if function is torch.nn.functional.ctc_loss:
            return _ctc_loss(*args, **kwargs)
        if function == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if function == torch.Tensor.data.__set__ and args[0].shape == args[1].shape:  # type: ignore[attr-defined]
            return args[0].detach().copy_(args[1].detach())
        if _validates(function, args, kwargs):
            torch._assert_async(torch.all(args[0]), _INVALID)
            return True
        # LayerDrop tests `torch.rand([]) < p` in Python, also where p is 0.
        is_test = function is torch.Tensor.lt and args[0] is self.draw and type(args[1]) in (int, float)
        if is_test and args[1] <= 0:
            return False
        result = function(*args, **(kwargs or {}))
        if function is torch.rand and result.ndim == 0:
            self.draw = result
        return result


@contextlib.contextmanager
def installed(members: Members) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.nn.modules.transformer._detect_is_causal_mask", _is_said_causal))
        for module, match in members.matches.items():
            if match.is_stateful and module.momentum is None:  # The graph inside a matched layer is never read.
                stack.enter_context(mock.patch.object(module, "momentum", 0.1))
        functions = (getattr(type(module).forward, "__globals__", {}) for module in members.names)
        for names in {id(names): names for names in functions if "len" not in names}.values():
            if not names.get("__name__", "torch.").startswith(("torch.", "transformers.")):
                names["len"] = _length
                stack.callback(names.pop, "len")
        stack.enter_context(packing.installed())
        stack.enter_context(_Substitutions())
        yield
