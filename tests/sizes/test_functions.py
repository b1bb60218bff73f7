"""Uses of the library with symbolic sizes that no case of the table has."""

import numpy as np
import pytest
from sizes.sized_cases import Sized, Symbolic
from sizes.test_table import by_mask, by_name
from table import case, floats

import murni
import murni.numpy as mnp
from murni import image, lax, random, sparse

KEY, MATRIX = random.key(0), sparse.BCOO.fromdense(np.float32([[1, 0, 2], [0, 0, 3]]))


def halved(x, taps):
    return lax.conv(x[None, None], mnp.ones((1, 1, taps, 1)), (2, 1), "SAME")


FUNCTIONS = {
    "unique": lambda x: (mnp.unique(x.round(), True, True, True), mnp.unique(x > 0, axis=0)),
    "sets": lambda x: [f(x[:, 0].round(), x[:, 1].round()) for f in (mnp.setxor1d, mnp.setdiff1d, mnp.union1d)],
    "bincount": lambda x: mnp.bincount((x[:, 0] * 9).astype("int8"), x[:, 1], 2),
    "trim_zeros": lambda x: [mnp.trim_zeros(x * (x > 1), sides) for sides in ("f", "b", "fb")],
    "delete": lambda x: (mnp.delete(x, x[:, 0] > 0, 0), mnp.delete(x, (x[:, 0] > 9).astype(int), 0)),
    "roots": lambda x: mnp.sort(abs(mnp.roots(lax.stop_gradient(x[:, 0] * (x[:, 1] > 0))))),
    "equal shapes": lambda x: [f(x, x[::2]) for f in (mnp.array_equal, mnp.array_equiv)],
    "two masks": lambda x: mnp.array_equal(x[x > 0], x[x >= 0]),
    "to a multiple": lambda x: [mnp.pad(x, ((0, -x.shape[0] % 4), (0, 0)), mode) for mode in ("constant", "reflect")],
    "residual": lambda x: halved(x, 3) + halved(x, 1) + lax.reduce_window(x, -np.inf, lax.max, (2, 1), (2, 1), "SAME"),
    "products": lambda x: (lax.cumprod(x, 0, True), mnp.ones((2, 3)).at[(x[:, 0] > 0).astype(int)].multiply(x)),
    "there and back": lambda x: mnp.fft.irfft(mnp.fft.rfft(x, axis=0), x.shape[0], 0),
    "ranges": lambda x: (mnp.arange(0, n := x.shape[0], 0.5), mnp.linspace(0, n, n, dtype=int), mnp.repeat(x, n)),
    "resize": lambda x: image.resize(x, (2 * x.shape[0], 3), "linear"),
    "sparse": lambda x: (MATRIX @ x.T, sparse.BCOO.fromdense(x, nse=3, n_batch=1) @ mnp.arange(3.0)),
    "dropout": lambda x: (random.bernoulli(KEY, 0.5, x.shape) * x, random.key_data(random.split(KEY, x.shape[0]))),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_trace_agrees_with_eager_mode(name):
    sized = Sized(case("numpy.ndarray", floats(6, 3), via=lambda _, library, x: FUNCTIONS[name](x)), ((0, 0),))
    assert not by_name(sized, Symbolic(sized, pads=True)) | by_mask(sized, Symbolic(sized, pads=True))


def test_squeeze_follows_a_named_size_and_checks_a_length():
    compiled = murni.jit(mnp.squeeze, shapes="n, _")
    assert [compiled(np.ones((n, 1))).shape for n in (3, 1, 2)] == [(3,), (), (2,)]
    with pytest.raises(ValueError, match=r"needs length_at_line_\d+ != 1"):
        murni.jit(lambda x: x[x > 1].squeeze())(mnp.arange(3))


def test_a_long_permutation_takes_as_many_rounds_as_at_its_size():
    compiled = murni.jit(lambda x: random.permutation(KEY, x), shapes="n")
    for size in (1625, 1626):
        np.testing.assert_array_equal(compiled(np.arange(size)), random.permutation(KEY, size))
