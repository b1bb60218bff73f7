"""Indexing and `.at[]`, against NumPy."""

import warnings

import numpy as np
import pytest

import murni
import murni.numpy as mnp
from murni.core import settings
from murni.core.errors import NonConcreteBooleanIndexError


def random_index(rng, shape):
    """A valid index of any form, and whether it holds a mask."""
    terms, axis, grid = [], 0, [(), (2,), (3, 1), (1,), (1, 2)][rng.integers(5)]
    masked = False
    while axis < len(shape) and rng.random() < 0.9:
        size, form = shape[axis], rng.integers(9)
        if form == 0:
            terms.append(None)
            continue
        if form == 1 and not any(term is Ellipsis for term in terms):
            terms.append(Ellipsis)
            axis += rng.integers(len(shape) - axis + 1)
            terms += [slice(None, None, -1)] * (len(shape) - axis)
            break
        if form == 2 and not masked and grid in ((), (1,), (3, 1)):
            terms.append(np.asarray(rng.random(shape[axis : axis + rng.integers(3)]) < 0.6))
            axis, masked = axis + terms[-1].ndim, True
            continue
        if form == 3:
            terms.append(int(rng.integers(-size, size)))
        elif form in (4, 5):
            terms.append(np.asarray(rng.integers(-size, size, grid[rng.integers(len(grid) + 1) :] * (not masked))))
        else:
            bounds = [None if rng.random() < 0.6 else int(rng.integers(-size - 1, size + 2)) for _ in range(2)]
            terms.append(slice(*bounds, [None, 1, 2, -1, -2][rng.integers(5)]))
        axis += 1
    return tuple(terms)


def results(x, index, values):
    at = x.at[index]
    return x[index], at.set(values), at.add(values), at.multiply(2), at.max(values), at.apply(lambda v: 2 * v + 1)


def expected_results(x, index, values):
    assigned, added, doubled, raised, counts = x.copy(), x.copy(), x.copy(), x.copy(), np.zeros_like(x)
    places = np.arange(x.size).reshape(x.shape)[index].ravel()
    for place, value in zip(places, values.ravel()):
        assigned.flat[place] = value
        added.flat[place] += value
        doubled.flat[place] *= 2
        raised.flat[place] = max(raised.flat[place], value)
        counts.flat[place] += 1
    return x[index], assigned, added, doubled, raised, (x + 1) * 2**counts - 1


def check_random_indices(seeds, transform):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        x = rng.integers(50, size=rng.integers(1, 5, rng.integers(5))).astype(np.float32)
        x = np.asarray(x)
        index = random_index(rng, x.shape)
        try:
            values = np.asarray(rng.integers(50, size=x[index].shape), np.float32)
        except IndexError:
            with pytest.raises(IndexError):
                mnp.asarray(x)[index]
            continue
        traced = {i: t for i, t in enumerate(index) if isinstance(t, np.ndarray) and t.dtype != bool}

        def function(x, traced, values, index=index):
            return results(x, tuple(traced.get(i, term) for i, term in enumerate(index)), values)

        found = transform(function)(mnp.asarray(x), murni.tree.map(mnp.asarray, traced), mnp.asarray(values))
        for ours, theirs in zip(found, expected_results(x, index, values)):
            np.testing.assert_array_equal(np.asarray(ours), theirs, err_msg=f"{seed}: {x.shape} {index}", strict=True)


def test_every_form_of_index_matches_numpy():
    check_random_indices(range(400), lambda function: function)


@pytest.mark.parametrize("strict", [True, False])
def test_traced_indices_match_numpy(strict):
    with settings.using(strict=strict):
        check_random_indices(range(12), murni.jit)


def primitives(function, *args):
    text = str(murni.make_jaxpr(function)(*args))
    return [
        name for name in ("gather", "scatter", "dynamic_slice", "dynamic_update_slice", "check") if f"{name}(" in text
    ]


def test_indices_use_the_simplest_primitive():
    x, i = mnp.ones((4, 5)), mnp.int32(1)
    assert primitives(lambda x: x[1:, ::-2][0, None], x) == []
    assert primitives(lambda x: x.at[1:3, 0].set(2), x) == ["dynamic_update_slice"]
    assert primitives(lambda x, i: x[:, i], x, i) == ["dynamic_slice", "check"]
    assert primitives(lambda x, i: x.at[i].set(0), x, i) == ["dynamic_update_slice", "check"]
    assert primitives(lambda x: x[np.array([-1, 2])], x) == ["gather"]


OUT_OF_RANGE = {
    "read": lambda x, i: x[0, i],
    "gather": lambda x, i: x[:, mnp.stack([i * 0, i])],
    "set": lambda x, i: x.at[0, i].set(1),
    "scatter": lambda x, i: x.at[:, mnp.stack([i * 0, i])].add(1),
    "take": lambda x, i: mnp.take(x, i, axis=1),
    "take_along_axis": lambda x, i: mnp.take_along_axis(x, mnp.full((2, 1), i), 1),
}


@pytest.mark.parametrize("name", OUT_OF_RANGE)
def test_an_index_out_of_range_raises(name):
    for function in (OUT_OF_RANGE[name], murni.jit(OUT_OF_RANGE[name])):
        for index in (3, -4):
            with pytest.raises(IndexError, match=rf"(?s)index {index} .* axis 1 with size 3.*test_indexing.py"):
                function(mnp.ones((2, 3)), mnp.int32(index))


@pytest.mark.parametrize("index", [3, -4, 2**32, 2**80, np.array([2**32 + 1]), np.array([2**64 - 1], np.uint64)])
def test_a_huge_index_does_not_wrap_into_range(index):
    with pytest.raises(IndexError, match="out of bounds"):
        mnp.arange(3)[index]


@pytest.mark.parametrize(
    "convert",
    [
        mnp.asarray,
        murni.jit(lambda i: i),
        lambda i: mnp.int32(0) + i,
        lambda i: mnp.array([i.reshape(-1)]),
        lambda i: mnp.zeros(2, int).at[:].set(i),
    ],
)
def test_an_integer_that_is_narrowed_unasked_does_not_wrap_silently(convert):
    for huge in (np.int64(2**32 + 1), np.array([1, 2**32 + 1]), np.array([2**32 + 1], np.uint64)):
        with pytest.raises(OverflowError, match=r"(?s)4294967297 does not fit.*test_indexing"):
            convert(huge)
    with warnings.catch_warnings(action="error"):
        convert(np.array([-(2**31), 2**31 - 1]))
        assert mnp.asarray(np.int64(2**32 + 1), "int32") == 1
        with settings.using(strict=False):
            convert(np.int64(2**32 + 1))


def test_without_strictness_reads_clamp_and_writes_drop():
    x = mnp.arange(3.0)
    with settings.using(strict=False):
        assert (x[7], x[-7], x[np.array([5])][0]) == (2, 0, 2)
        assert x.at[7].set(9).tolist() == x.at[np.array([3, -4])].add(9).tolist() == [0, 1, 2]
        assert np.isnan(mnp.take(x, 3))


def test_narrow_index_types_do_not_overflow():
    x = mnp.arange(600).reshape(300, 2)
    assert murni.jit(lambda i: x[i, 1])(np.int8(-1)) == 599
    assert murni.jit(lambda i: mnp.take(x, i, mode="wrap"))(np.int8(-1)) == 599
    assert x[mnp.uint8(255), 0] == 510


def test_an_empty_axis_has_no_element():
    with pytest.raises(IndexError):
        mnp.zeros((0, 2))[0]
    assert mnp.zeros((0, 2)).at[1].get(mode="fill", fill_value=4).tolist() == [4, 4]
    assert mnp.zeros((0, 2))[np.zeros(0, int)].shape == (0, 2)


@pytest.mark.parametrize("transform", [lambda f: f, murni.jit])
def test_a_mask_of_the_wrong_length_raises(transform):
    for strict in (True, False):
        with settings.using(strict=strict), pytest.raises(IndexError, match="does not match"):
            transform(lambda x, mask: x.at[mask].set(0))(mnp.ones(3), mnp.array([True, False]))


def test_updates_under_a_traced_mask():
    x, mask, row = np.arange(24.0).reshape(2, 3, 4), np.array([True, False, True]), np.arange(4.0)

    @murni.jit
    def updated(x, mask, row):
        return (
            x.at[:, mask].set(row),
            x.at[1, mask, ::2].add(5),
            x.at[x > 20].multiply(2),
            x.at[:, mask].apply(mnp.negative),
            x.at[0, :, x[0, 0] > 1].set(row[:3]),
        )

    expected = [x.copy() for _ in range(5)]
    expected[0][:, mask] = row
    expected[1][1, mask, ::2] += 5
    expected[2][x > 20] *= 2
    expected[3][:, mask] *= -1
    expected[4][0, :, x[0, 0] > 1] = row[:3]
    np.testing.assert_array_equal(updated(x, mask, row), expected)


@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: x.at[x > 0].set(mnp.ones(2))])
def test_a_shape_that_differs_between_examples_shows_the_rewrite(function):
    with pytest.raises(NonConcreteBooleanIndexError, match=r"(?s)where\(mask, x, 0\).*test_indexing.py"):
        murni.vmap(function)(mnp.array([[1.0, -1, 2]]))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: x[0, 0, 0], IndexError, "Too many indices"),
        (lambda x: x[..., 0, ...], IndexError, "one ellipsis"),
        (lambda x: x[1.0], TypeError, "must be an integer"),
        (lambda x: x["a"], TypeError, "must be an integer"),
        (lambda x: x[np.zeros(2, int), np.zeros(3, int)], IndexError, "do not broadcast"),
        (lambda x: x.at[0].set(mnp.ones(2)), ValueError, "Incompatible shapes"),
        (lambda x: x.at[0].get(mode="nearest"), ValueError, "Unknown mode"),
        (lambda x: x.__setitem__(0, 1), TypeError, r"x\.at\[i\]\.set"),
        (murni.vmap(lambda x: x[: x.argmax()]), IndexError, "dynamic_slice"),
    ],
)
def test_bad_indices_are_explained(function, error, message):
    with pytest.raises(error, match=message):
        function(mnp.ones((2, 3)))


def test_an_update_that_loses_its_fraction_warns():
    with pytest.warns(FutureWarning, match="do not fit"):
        assert mnp.arange(3).at[2].multiply(1.5).tolist() == [0, 1, 3]
