"""Ignored labels and the CTC loss, against PyTorch and optax."""

import functools

import jax
import numpy as np
import optax
import pytest
import torch
import torch.nn.functional as F
from compiler.harness import translated
from numpy.testing import assert_allclose, assert_array_equal
from table import floats, ints

import murni
import murni.numpy as jnp
import murni.torch
from murni import optim

cross_entropy = optim.softmax_cross_entropy_with_integer_labels


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("index", [-100, 2])
def test_ignored_labels_as_in_pytorch(index, reduction):
    logits, labels = floats(2, 4, 3), np.array([[0, index, 3], [index, index, 1]])
    theirs = torch.tensor(logits, requires_grad=True)
    expected = F.cross_entropy(theirs, torch.tensor(labels), ignore_index=index, reduction=reduction)
    expected.sum().backward()

    def loss(x):
        losses = cross_entropy(x, labels, 1, ignore_index=index, reduction=reduction)
        return losses.sum(), losses

    gradient, found = murni.grad(loss, has_aux=True)(np.where((labels == index)[:, None], np.nan, logits))
    assert_allclose(found, expected.detach(), 1e-6, strict=True)
    assert_allclose(gradient, theirs.grad, 1e-5, 1e-7)


def test_the_mean_of_no_labels_is_zero_and_stray_labels_still_raise():
    loss = functools.partial(cross_entropy, ignore_index=-100, reduction="mean")
    compiled, logits = murni.jit(murni.value_and_grad(loss), shapes=("n, _", "n")), floats(3, 4)
    value, gradient = compiled(logits, np.full(3, -100))
    assert value == 0 and not gradient.any()
    assert_allclose(compiled(logits, np.array([1, -100, 0]))[0], cross_entropy(logits[::2], [1, 0]).mean(), 1e-6)
    for label in (-1, 4):
        with pytest.raises(IndexError, match=f"label {label} is not one of 4"):
            compiled(logits, np.array([-100, label, 0]))
    for dtype in ("uint8", "uint32"):
        assert_allclose(loss(logits, np.ones(3, dtype)), cross_entropy(logits, [1, 1, 1]).mean(), 1e-6)
    without_classes = loss(logits, [1, 1, 1], where=np.array([[True], [False], [False]]))
    assert_allclose(without_classes, cross_entropy(logits[0], 1), 1e-6)
    with pytest.raises(ValueError, match="reduction must be"):
        cross_entropy(logits, [0, 0, 0], reduction="average")


def test_ignoring_labels_keeps_the_logits_from_existing_whole():
    step = murni.value_and_grad(lambda w, h, y: cross_entropy(h @ w.T, y, ignore_index=-100, reduction="mean"), (0, 1))
    w, h = (jnp.broadcast_to(jnp.float32(0), shape) for shape in [(50257, 256), (8, 512, 256)])
    assert translated(step, w, h, jnp.zeros((8, 512), int)).module.arena.size < 4096 * 50257 * 4 / 3


# Plain, repeated, just possible, empty, without frames, and two that are impossible.
TARGETS = [[1, 2, 3], [2, 2, 1, 1], [3, 3], [], [], [1, 1], [2]]
FRAMES, LENGTHS = np.array([7, 7, 3, 4, 0, 2, 0]), np.array([len(row) for row in TARGETS])
LABELS = np.array([row + [-100] * (4 - len(row)) for row in TARGETS])
FRAME_GAPS, LABEL_GAPS = np.arange(7) >= FRAMES[:, None], np.arange(4) >= LENGTHS[:, None]
LOGITS = floats(7, 7, 5) * 3


def ctc_by_pytorch(logits, labels, frames, lengths, blank=0):
    x = torch.tensor(logits, requires_grad=True)
    integers = map(torch.tensor, (labels, frames, lengths))
    loss = F.ctc_loss(x.log_softmax(2).transpose(0, 1), *integers, blank, "none", zero_infinity=True)
    loss.sum().backward()
    return loss.detach().numpy(), x.grad.numpy()


def ctc_and_gradient(logits, *rest, **options):
    loss, pull_back = murni.vjp(lambda x: optim.ctc_loss(x, *rest, **options), logits)
    return loss, pull_back(jnp.ones_like(loss))[0]


@pytest.mark.parametrize("blank", [0, 4])
def test_ctc_as_in_pytorch(blank):
    logits = np.where(FRAME_GAPS[:, :, None], np.nan, LOGITS)
    loss, gradient = ctc_and_gradient(logits, FRAME_GAPS, LABELS, LABEL_GAPS, blank_id=blank, log_epsilon=0)
    for found, expected in zip((loss, gradient), ctc_by_pytorch(LOGITS, LABELS, FRAMES, LENGTHS, blank)):
        assert_allclose(found, expected, 1e-5, 1e-5)
    exact = optim.ctc_loss(logits, FRAME_GAPS, LABELS, LABEL_GAPS, blank_id=blank, log_epsilon=-np.inf)
    assert_array_equal(exact, [*loss[:5], np.inf, np.inf])


def test_ctc_as_in_optax_with_gaps_between_frames():
    arguments = LOGITS, FRAME_GAPS[:, [3, 0, 6, 1, 2, 5, 4]] * 1.0, LABELS.clip(0), LABEL_GAPS * 1.0
    found, expected = optim.ctc_loss(*arguments), jax.jit(optax.ctc_loss)(*arguments)
    assert_allclose(found[:5], expected[:5], 1e-5)
    assert_allclose(found[5:], expected[5:], 1e-3)


def test_ctc_with_named_sizes():
    compiled = murni.jit(ctc_and_gradient, shapes=("b, t, _", "b, t", "b, n", "b, n"))
    for frames, lengths in [([12, 9], [4, 2]), ([7, 5, 6], [1, 0, 3])]:
        logits, labels = floats(len(frames), max(frames), 3), ints(len(frames), max(lengths), high=2) + 1
        frame_gaps, label_gaps = (np.arange(max(n)) >= np.array(n)[:, None] for n in (frames, lengths))
        found = compiled(logits, frame_gaps, labels, label_gaps)
        for ours, theirs in zip(found, ctc_by_pytorch(logits, labels, frames, lengths)):
            assert_allclose(ours, theirs, 1e-5, 1e-5)


def test_ctc_at_the_extremes():
    certain = np.where(np.eye(3)[[1, 0, 1, 2]], 0, -np.inf)[None]
    loss, gradient = ctc_and_gradient(jnp.asarray(certain), np.zeros((1, 4)), [[1, 1, 2]], np.zeros((1, 3)))
    assert loss == 0 and not gradient.any()
    uniform = optim.ctc_loss(np.zeros((1, 4, 3)), np.zeros((1, 4)), np.zeros((1, 0), int), np.zeros((1, 0)))
    assert_allclose(uniform, [4 * np.log(3)], 1e-6)
    assert np.isnan(optim.ctc_loss(np.full((1, 2, 3), np.nan), np.zeros((1, 2)), [[1]], [[0]]))


def test_ctc_mistakes():
    for error, message, labels, gaps, blank in [
        (IndexError, "label 5 is not one of 5", [1, 5], [0, 0], 0),
        (ValueError, "is the blank", [1, 0], [0, 0], 0),
        (ValueError, "follows padding", [1, 2], [1, 0], 0),
        (ValueError, "0 or 1, not 2", [1, 2], [0, 2], 0),
        (ValueError, "blank_id must be", [1, 2], [0, 0], -1),
        (ValueError, "needs logits", [1, 2], 2, 0),
    ]:
        with pytest.raises(error, match=message):
            optim.ctc_loss(LOGITS[:1], FRAME_GAPS[:1], [labels], [gaps], blank_id=blank)


class Transcriber(torch.nn.Module):
    def forward(self, logits, targets, frames, lengths):
        return F.ctc_loss(logits.log_softmax(2).transpose(0, 1), targets, frames, lengths, zero_infinity=True)


def test_pytorchs_ctc_converts():
    arguments = tuple(map(torch.tensor, (LOGITS, LABELS[~LABEL_GAPS], FRAMES, LENGTHS)))
    model = murni.torch.convert(Transcriber(), arguments)
    others = arguments[0], arguments[1], arguments[2].flip(0), arguments[3].roll(1)
    assert_allclose(murni.jit(lambda *xs: model(*xs))(*others), Transcriber()(*others), 1e-5)
