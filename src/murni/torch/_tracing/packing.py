"""Stand-ins that let `torch.export` trace packed sequences.

PyTorch reads the size of the batch from `batch_sizes[0]`, which is data. Here that tensor carries the size along.
"""

import contextlib
import functools
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn.utils import rnn

_BATCH = "murni_batch"


def packed_shapes(x: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> tuple[torch.Tensor, ...]:
    rows, steps = (torch.library.get_ctx().new_dynamic_size() for _ in range(2))
    batch_sizes = lengths.new_empty(steps)
    torch._check(lengths.shape[0] == x.shape[not batch_first])
    setattr(batch_sizes, _BATCH, lengths.shape[0])
    return x.new_empty(rows, *x.shape[2:]), batch_sizes


def padded_shapes(data: Any, batch_sizes: Any, batch_first: bool, _: Any, total: Any) -> tuple[torch.Tensor, ...]:
    batch, steps = getattr(batch_sizes, _BATCH), batch_sizes.shape[0] if type(total) is int and total <= 0 else total
    sizes = (batch, steps) if batch_first else (steps, batch)
    return data.new_empty(*sizes, *data.shape[1:]), batch_sizes.new_empty(batch)


def answer(function: Any, args: Any) -> Any:
    """What PyTorch's own code is told in place of a number in `batch_sizes`, or None."""
    if function not in (torch.Tensor.__getitem__, torch.Tensor.size) or not hasattr(args[0], _BATCH):
        return None
    callers = [frame.f_code for frame, _ in traceback.walk_stack(None)]
    if function is torch.Tensor.size:  # The operator compares its total length itself, and takes 0 for none.
        return 0 if rnn.pad_packed_sequence.__code__ in callers else None
    forwards = [kind.forward.__code__ for kind in (torch.nn.LSTM, torch.nn.GRU, torch.nn.RNN)]
    return getattr(args[0], _BATCH) if any(code in callers for code in forwards) else None


def _new(original: Callable[..., Any], cls: Any, *args: Any, **kwargs: Any) -> Any:
    """For a sequence that was packed outside the module."""
    data, batch_sizes, order, _ = sequence = original(cls, *args, **kwargs)
    if isinstance(batch_sizes, torch._subclasses.FakeTensor) and not hasattr(batch_sizes, _BATCH):
        setattr(batch_sizes, _BATCH, (data[: batch_sizes[0].item()] if order is None else order).shape[0])
    return sequence


def _expected_size(layer: Any, original: Callable[..., Any], x: Any, batch_sizes: Any) -> Any:
    """`int(batch_sizes[0])` would fix the size."""
    if not hasattr(batch_sizes, _BATCH):
        return original(layer, x, batch_sizes)
    return original(layer, types.SimpleNamespace(size=lambda _: getattr(batch_sizes, _BATCH)), None)


@contextlib.contextmanager
def installed() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        new = staticmethod(functools.partial(_new, rnn.PackedSequence.__new__))
        stack.enter_context(mock.patch.object(rnn.PackedSequence, "__new__", new))
        for kind, name in (torch.nn.RNNBase, "get_expected_hidden_size"), (torch.nn.LSTM, "get_expected_cell_size"):
            stack.enter_context(
                mock.patch.object(kind, name, functools.partialmethod(_expected_size, getattr(kind, name)))
            )
        yield
