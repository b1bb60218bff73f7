"""Converted modules with named sizes, and with lengths that depend on data, against PyTorch."""

import math
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn as layers
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import murni
import murni.numpy as jnp
from murni.errors import ConcretizationTypeError
from murni.torch import aten, convert, state_dict
from murni.torch._structures import tensors_in
from murni.torch._trying import arrays_in

SIZES = (3, 4), (1, 1), (4, 2)  # They share a capacity, and so a compilation.


class Holder(layers.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, y):
        return self.function(self, x, y)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def close(found, expected):
    for x, y in zip(arrays_in(found), tensors_in(expected), strict=True):
        np.testing.assert_allclose(np.asarray(x), y.detach().numpy(), 2e-4, 2e-5, strict=True)


def agrees_with_one_trace(module, example, shapes, sizes=SIZES):
    """In results and in gradients. It gives the model."""
    model, traces = convert(module.eval(), example(3, 5)), []

    def loss(model, *args):
        traces.append(args)
        results = arrays_in(model(*args))
        return sum(jnp.sin(x).sum() for x in results if x.dtype == np.float32), results

    step = murni.jit(murni.grad(loss, has_aux=True), shapes=(None, *shapes))
    for size in sizes:
        args = example(*size)
        expected, (gradients, results) = module(*args), step(model, *args)
        close(results, expected)
        names, weights = zip(*module.named_parameters())
        total = sum(x.sin().sum() for x in tensors_in(expected) if x.dtype == torch.float32)
        gradients = state_dict(gradients)
        for name, wanted in zip(names, torch.autograd.grad(total, weights, materialize_grads=True)):
            torch.testing.assert_close(gradients[name], wanted, rtol=1e-3, atol=1e-4, msg=name)
    assert len(traces) == 1
    close(model(*args), expected)
    return model


def labelled(batch, length):
    return torch.randn(batch, length, 2), torch.randint(3, (batch, length))


def with_lengths(batch, length):
    return torch.randn(batch, length, 2), torch.randint(1, length + 1, (batch,))


def test_a_language_model_with_its_loss():
    def example(batch, length):
        mask = torch.arange(length) < (length - torch.arange(batch)).clamp(min=1)[:, None]
        return torch.randint(9, (batch, length)), mask.long()

    def forward(m, tokens, mask):
        logits = m.model(tokens, attention_mask=mask, use_cache=False).logits
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten(), reduction="sum")

    config = transformers.GPT2Config(vocab_size=9, n_positions=8, n_embd=4, n_layer=1, n_head=2)
    module = Holder(forward, model=transformers.GPT2LMHeadModel(config))
    agrees_with_one_trace(module, example, ("b, n", "b, n"))


def test_images_of_any_size():
    def forward(m, x, _):
        y = F.avg_pool2d(m.convolution(x), 3, 2, 1, ceil_mode=True, count_include_pad=False)
        y = F.interpolate(y, scale_factor=2)
        return F.interpolate(y, x.shape[2:], mode="bilinear") + x, F.adaptive_avg_pool2d(x, 3)

    def example(height, width):
        return torch.randn(2, 2, height + 8, width + 8), torch.zeros(())

    module = Holder(forward, convolution=layers.Conv2d(2, 2, 3))
    agrees_with_one_trace(module, example, ("_, _, h, w", None), [(3, 5), (4, 8), (8, 3)])


def test_sizes_as_numbers():
    def forward(m, x, y):
        length, x = x.shape[1], m.linear(x)
        halves = x[:, : math.ceil(length / 2)], x[:, length // 2 :]
        return *halves, x / length**0.5, torch.arange(length, 0, -1), x.var(1, correction=0), x.median(1).values

    agrees_with_one_trace(Holder(forward, linear=layers.Linear(2, 2)), labelled, ("b, n, _", "b, n"))


def test_what_pytorch_assumed_holds_of_named_sizes():
    def forward(m, x, y):
        is_usual = x.shape[0] != 1 and x.shape[1] % 2 == 0 and x.shape[1] != 6 and x.shape[0] < 8
        return (x * y[:, None] + torch.ones(3)[:, None, None] if is_usual else x).squeeze()

    def example(batch, length, other=None):
        return torch.randn(batch, length), torch.randn(other or batch)

    module = Holder(forward)
    function = murni.jit(convert(module, example(2, 4)), shapes=("b, n", "m"))
    for args in example(2, 4), example(3, 2):
        close(function(*args), module(*args))
    refused = {(1, 4): "batch != 1", (8, 4): "batch <= 7", (2, 3): "length % 2", (2, 6): "!= 6", (2, 4, 3): "equal"}
    for sizes, message in refused.items():
        with pytest.raises(ValueError, match=rf"(?s){message}.*test_sizes\.py"):
            function(*example(*sizes))
    squeeze = murni.jit(aten.squeeze, shapes="b, n")
    assert [squeeze(jnp.ones(shape)).shape for shape in ((2, 3), (1, 3), (2, 1))] == [(2, 3), (3,), (2,)]


def test_a_branch_is_not_taken_for_a_question_of_strides():
    module = Holder(lambda m, x, y: y[:, 1:].flatten() + (1 if y.shape[1] > 2 else 0))
    with pytest.raises(ValueError, match="traced assuming"):
        convert(module, labelled(3, 5))(*labelled(3, 2))


def test_a_folder_of_an_earlier_release_takes_names():
    model = runpy.run_path(str(Path(__file__).with_name("port_0_1") / "model.py"))["load"]()
    function = murni.jit(model, shapes="b, n")
    for x in torch.randn(3, 3), torch.randn(1, 3):
        np.testing.assert_allclose(function(x), model(x), 1e-5, 1e-6)
    with pytest.raises(ValueError, match=r"must be float32\[batch, 3\]"):
        function(torch.randn(3, 4))


def test_masks():
    def forward(m, x, y):
        chosen = m.linear(x)[y > 0]
        loss = F.cross_entropy(chosen, y[y > 0] - 1, reduction="sum") / max(chosen.shape[0], 1)
        x, (rows, columns) = x.clone(), torch.where(y == 2)
        x[y == 0] = m.linear(x[y == 0])
        mirrored = chosen + x.flip(1)[y.flip(1) > 0]  # Two lengths that only the data makes equal.
        return loss, mirrored, x[rows, columns], y.nonzero(), m.linear(x[y > 5]), x.masked_select(x > 0)

    agrees_with_one_trace(Holder(forward, linear=layers.Linear(2, 2)), labelled, ("b, n, _", "b, n"))


def test_batch_norm_of_a_selection():
    module = Holder(lambda m, x, y: m.norm(x[y < 3]), norm=layers.BatchNorm1d(2))
    model, state = murni.nn.init_state(convert(module, labelled(3, 5)))
    step = murni.jit(lambda state, x, y: model(x, y, state=state), shapes=(None, "b, n, _", "b, n"))
    for x, y in labelled(3, 4), labelled(1, 2):
        found, state = step(state, x, y)
        close(found, module(x, y))
    with pytest.raises(ValueError, match=r"1 < count|needs"):
        step(state, x, torch.tensor([[0, 3]]))
    close(murni.nn.inference_mode(murni.torch.with_state(model, state))(x, y), module.eval()(x, y))


def test_counts_and_items():
    def forward(m, x, y):
        counts, rows = torch.bincount(y.flatten() % 2, minlength=2), x.flatten(0, 1)
        first, second = rows.split(counts[:2].tolist())
        routed = torch.cat([m.linear(first), second]) + rows
        return routed, x[:, : y[0, 0].item()], y.unique(return_inverse=True, return_counts=True), counts * m.linear.bias

    agrees_with_one_trace(Holder(forward, linear=layers.Linear(2, 2)), labelled, ("b, n, _", "b, n"))


def test_a_packed_lstm():
    def forward(m, x, lengths):
        packed, states = m.lstm(pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(packed, batch_first=True), states

    module = Holder(forward, lstm=layers.LSTM(2, 3, bidirectional=True))
    model = agrees_with_one_trace(module, with_lengths, ("b, n, _", "b"))
    with pytest.raises(ValueError, match="a length is 0"):
        model(torch.ones(2, 3, 2), torch.tensor([2, 0]))


def test_a_packed_gru_of_sorted_sequences():
    def forward(m, x, lengths):
        packed, state = m.gru(pack_padded_sequence(x.transpose(0, 1), lengths))
        return pad_packed_sequence(packed, padding_value=2.0, total_length=x.size(1))[0] + x.transpose(0, 1), state

    def example(batch, length):
        x, lengths = with_lengths(batch, length)
        return x, lengths.sort(descending=True).values

    model = agrees_with_one_trace(Holder(forward, gru=layers.GRU(2, 2)), example, ("b, n, _", "b"))
    with pytest.raises(ValueError, match="enforce_sorted=False"):
        model(torch.ones(2, 3, 2), torch.tensor([2, 3]))


def test_lengths_as_a_list():
    module = Holder(lambda m, x, lengths: pack_padded_sequence(x, lengths.tolist(), True, False).data)
    args = with_lengths(2, 6)
    close(convert(module, with_lengths(2, 3))(*args), module(*args))


def test_what_later_code_needs_of_a_length_is_checked():
    module = Holder(lambda m, x, y: torch.zeros(x[x > 0].shape) + y)  # The selection itself is never read.
    model, x = convert(module, (torch.tensor([1.0, 2, -1]), torch.ones(2))), torch.tensor([1.0, -2, 3, 4])
    for function in model, murni.jit(model):
        close(function(x, torch.ones(3)), torch.ones(3))
        with pytest.raises(ValueError, match="what is computed from it needs"):
            function(x, torch.ones(2))


def test_checks_of_items_are_kept():
    def forward(m, x, y):
        torch._check((x > 0).all().item())
        torch._check(y.item() < 5)
        return x + 1

    x, y = torch.ones(2), torch.tensor(1)
    model = convert(Holder(forward), (x, y))
    close(model(x, y), x + 1)
    for args in (-x, y), (x, y + 4):
        with pytest.raises(ValueError, match="come from the data"):
            model(*args)


def test_lengths_without_a_bound():
    module, y = Holder(lambda m, x, y: (y.bincount(), x.repeat_interleave(y))), torch.tensor([0, 4, 1])
    model = convert(module, (torch.ones(2), torch.tensor([1, 2])))
    close(model(y / 2, y), module(y / 2, y))
    with pytest.raises(ConcretizationTypeError, match="minlength="):
        murni.jit(model)(y / 2, y)
    with pytest.raises(ValueError, match="minlength=3 bins, and 4 lies beyond"):
        murni.jit(lambda y: aten.bincount(y, minlength=3))(y)
    with pytest.raises(ValueError, match="Name the axis to squeeze"):
        murni.jit(lambda y: aten.squeeze(aten.nonzero(y == 4)))(y)
