"""Compiled Fourier transforms, against NumPy's in double precision."""

import numpy as np
import pytest
from compiler.harness import array, translated

import murni
import murni.numpy as mnp
from murni.compiler.cpu.ir.program import Routine

SHAPES = [(1,), (2,), (3, 7), (17, 1), (33, 60), (2, 3, 122), (256,), (5, 2310), (4096,), (18, 61, 6), (2, 67)]


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_kind_is_as_accurate_as_its_type(shape):
    rng = np.random.default_rng(shape)
    dtype = np.complex128 if sum(shape) % 2 else np.complex64
    z = (rng.standard_normal(shape) + 1j * rng.standard_normal(shape)).astype(dtype)
    axes = range(len(shape))[-2:]

    def transforms(fft, z):
        half = z[..., : shape[-1] // 2 + 1]
        return fft.fft(z), fft.ifftn(z), fft.rfftn(z.real, axes=axes), fft.irfftn(half, shape[-2:], axes)

    found = murni.jit(lambda z: transforms(mnp.fft, z))(array(z))
    for ours, theirs in zip(found, transforms(np.fft, z.astype(np.complex128)), strict=True):
        assert ours.shape == theirs.shape
        assert np.linalg.norm(np.asarray(ours) - theirs) <= 4 * np.finfo(dtype).eps * np.linalg.norm(theirs)


@pytest.mark.parametrize("length", [4, 300, 1000])
def test_the_ends_of_half_a_spectrum_are_real(length):
    spectrum = np.ones(length // 2 + 1, np.complex64)
    spectrum[[0, -1]] = complex(1, np.nan), 1 + 1e8j
    np.testing.assert_allclose(murni.jit(mnp.fft.irfft)(spectrum), np.eye(length)[0], atol=1e-6)
    assert not np.asarray(murni.jit(mnp.fft.rfft)(np.sin(np.arange(length))))[[0, -1]].imag.any()


def test_a_nan_stays_in_its_own_signal():
    x = np.ones((20, 48), np.float32)
    x[7, 5] = np.nan
    assert np.isnan(murni.jit(mnp.fft.rfft)(x)).any(axis=1).nonzero()[0].tolist() == [7]


@pytest.mark.parametrize(("length", "calls"), [(1000, 0), (61 * 64, 0), (67, 1)])
def test_only_a_large_prime_factor_calls_python(length, calls):
    assert len(translated(mnp.fft.fft, mnp.ones((4, length))).steps(Routine)) == calls
