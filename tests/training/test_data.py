"""Batches from arrays, memory maps, ragged sequences and other libraries' loaders."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import murni
from murni import data, random

KEY = random.key(0)


def test_each_epoch_visits_every_row_once_in_a_new_order(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(24).reshape(12, 2))
    arrays = {"x": np.load(tmp_path / "rows.npy", mmap_mode="r"), "y": murni.numpy.arange(12)}
    batches = data.Batches(arrays, 4, key=KEY)
    orders = [np.concatenate([batch["y"] for batch in batches.epoch(epoch)]).tolist() for epoch in range(2)]
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(12)) != orders[0] != orders[1]
    assert all(type(batch["x"]) is np.ndarray and (batch["x"][:, 0] == 2 * batch["y"]).all() for batch in batches)


def test_a_run_resumes_from_a_step_number():
    ragged = [np.arange(n) for n in range(30)]
    for make in (lambda: data.Batches((np.arange(10),), 3, key=KEY), lambda: data.Buckets(ragged, 4, key=KEY)):
        unbroken = list(make().steps(stop=25))
        for resumed, expected in zip(make().steps(11), unbroken[11:]):
            assert_array_equal(resumed[0], expected[0])


def test_the_last_batch():
    def epoch(remainder):
        return murni.tree.map(np.ndarray.tolist, list(data.Batches(np.arange(5), 3, remainder=remainder)))

    assert epoch("drop") == [[0, 1, 2]]
    assert epoch("keep") == [[0, 1, 2], [3, 4]]
    assert epoch("pad") == [([0, 1, 2], [True, True, True]), ([3, 4, 3], [True, True, False])]


def test_pad():
    padded, mask = data.pad([[1, 2], [], [3]], value=-1)
    assert padded.tolist() == [[1, 2], [-1, -1], [3, -1]] and padded.dtype.kind == "i"
    assert_array_equal(mask, padded >= 0)
    assert data.pad([np.ones((2, 3))], 4)[0].shape == (1, 4, 3)


def test_ragged_data_compiles_once_a_bucket():
    sequences, shapes = [np.full(n, n, np.int16) for n in range(1, 61)], []

    @murni.jit
    def total(padded, mask, lengths):
        shapes.append(padded.shape)
        return (padded * mask).sum(), ((mask.sum(1) == lengths) | ~mask.any(1)).all()

    buckets = data.Buckets(sequences, 5, alongside=[np.arange(1, 61)], value=7, key=KEY)
    totals, aligned = zip(*(total(*batch) for batch in buckets))
    assert sum(totals) == sum(n * n for n in range(1, 61)) and all(aligned)
    assert sorted(shapes) == [(5, 8), (5, 16), (5, 32), (5, 64)]


def test_a_pytorch_loader_feeds_a_step():
    dataset = [(np.full(2, i, np.float32), i) for i in range(6)]
    step = murni.jit(lambda x, y: x.sum() + y.sum())
    assert [step(*batch) for batch in torch.utils.data.DataLoader(dataset, 3)] == [9, 36]


def test_one_array_alongside_is_not_split_into_its_rows():
    _, _, labels = data.Buckets([[1], [1, 2]], 2, alongside=np.array([[1, 2], [3, 4]]))[0]
    assert labels.tolist() == [[1, 2], [3, 4]]


MISTAKES = {
    "3 at 'x', 4 at 'y'": lambda: data.Batches({"x": np.ones(3), "y": np.ones(4)}, 2),
    "3 rows make no batch of 4": lambda: data.Batches(np.ones(3), 4),
    "0 rows": lambda: data.Batches(np.ones(0), 4, remainder="pad"),
    "Convert lists": lambda: data.Batches([1, 2, 3], 1),
    "batch_size must be": lambda: data.Batches(np.ones(3), 0),
    "no step -1": lambda: data.Batches(np.ones(3), 1)[-1],
    "Sequence 1 has 3 items, more than 2": lambda: data.pad([[1], [1, 2, 3]], 2),
    "Sequence 0 has 9 items": lambda: data.Buckets([range(9)], 2, lengths=[4, 8]),
    "Sequence 1 is 'text'": lambda: data.Buckets([[1], "text"], 2),
    "-1 does not fit": lambda: data.Buckets([np.ones(2, np.uint8)], 2, value=-1),
    "only along their first axis": lambda: data.Buckets([np.ones((2, 3)), np.ones((2, 1))], 2),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes(message):
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        MISTAKES[message]()
