"""Compiled Fourier transforms, against NumPy's in double precision."""

import numpy as np
import pytest
from compiler.harness import TARGETS, array, assert_close, normal, run_for, runnable, translated

import murni
import murni.numpy as mnp
from murni import lax
from murni.compiler.cpu.ir.program import Kernel, Routine

SHAPES = [(1,), (2,), (3, 7), (17, 1), (33, 60), (2, 3, 122), (256,), (5, 2310), (4096,), (18, 61, 6), (2, 131)]
SHAPES += [(3 * 7 * 11,), (1 << 18,)]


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


@pytest.mark.parametrize("length", [1000, 61 * 64, 10007])
def test_no_length_calls_python(length):
    assert not translated(mnp.fft.fft, mnp.ones((4, length))).steps(Routine)


def test_the_work_for_a_prime_grows_as_n_log_n():
    def work(length):
        kernels = translated(mnp.fft.fft, mnp.ones(length), cpu=TARGETS["avx2"]).steps(Kernel)
        return sum(kernel.cycles for kernel in kernels)

    assert work(100_003) < 30 * work(10_007)


@pytest.mark.parametrize("rows", [512, 1000])
def test_the_stages_run_in_one_kernel_with_their_neighbours(rows):
    found = translated(lambda x: mnp.fft.irfft(mnp.fft.rfft(x * 2) * 1j) + 1, normal(rows, 256), cpu=TARGETS["avx2"])
    assert len(found.steps(Kernel)) == 1 and not any("gather" in text or "scatter" in text for text in found.texts)


OPERANDS = {
    "columns": lambda m, z: z.T,
    "computed": lambda m, z: m.exp(z.real) * z,
    "reversed": lambda m, z: z[::-1, ::-1],
    "padded": lambda m, z: m.pad(z, [(3, 0), (5, 7)]),
    "repeated": lambda m, z: m.broadcast_to(z[0], z.shape),
    "channels last": lambda m, z: z.reshape(-1, 12, 3).transpose(0, 2, 1),
}


@pytest.mark.parametrize(("name", "cpu"), [*zip(OPERANDS, ["host", "avx2", "sse2"] * 2)])
def test_an_operand_may_lie_in_any_order(name, cpu):
    z = np.asarray(normal(37, 36)) + 1j * np.asarray(normal(37, 36, seed=1))
    found = run_for(runnable(cpu), lambda z: mnp.fft.fft(OPERANDS[name](mnp, z)), array(z))
    assert_close(found, [np.fft.fft(OPERANDS[name](np, z)).astype(z.dtype)], 1e-6)


@pytest.mark.parametrize("shape", [(263, 10), (2, 300, 6), (272, 4, 6)], ids=str)
def test_many_signals_in_ragged_and_nested_runs(shape):
    def transforms(fft, x):
        return fft.rfft(x), fft.irfft2(x[..., ::-1] * 1j + x), fft.fft2(x)

    x = normal(*shape)
    assert_close(murni.jit(lambda x: transforms(mnp.fft, x))(x), transforms(np.fft, np.asarray(x)), 1e-6)


@pytest.mark.parametrize("shape", [(1,), (6,), (3, 7), (2, 3, 4)], ids=str)
def test_the_gradient_of_a_real_transform_is_a_real_transform(shape):
    x = normal(*shape)
    cotangent = np.fft.rfftn(np.asarray(normal(*shape, seed=1))) * np.complex64(1 + 2j)
    whole = np.pad(cotangent, [*[(0, 0)] * (x.ndim - 1), (0, shape[-1] - cotangent.shape[-1])])
    pullback = murni.jit(lambda c: murni.vjp(mnp.fft.rfftn, x)[1](c)[0])
    assert_close(pullback(cotangent), np.fft.fftn(whole).real, 1e-6)
    assert "IRFFT" in str(murni.make_jaxpr(pullback)(cotangent))


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_complex_division_by_a_real_number_has_the_edge_cases_of_eager_mode(dtype):
    parts = np.float32([0, -0.0, 4, -4, np.inf, -np.inf, np.nan])
    re, im, by = (x.ravel() for x in np.meshgrid(parts, parts, parts))
    z = lax.complex(re, im)
    expected = np.asarray(z / by)
    assert repr(np.asarray(murni.jit(mnp.divide)(z, by.astype(dtype))).tolist()) == repr(expected.tolist())


def test_a_transposed_result_with_ragged_axes_is_not_gathered():
    found = translated(lambda x: mnp.fft.rfft(x).swapaxes(1, 2).real, normal(8, 501, 512), cpu=TARGETS["avx512"])
    assert not any("gather" in text or "scatter" in text for text in found.texts)
