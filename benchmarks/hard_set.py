"""Kinds of computation on which Murni was slow or wasteful. Same form as open_set.py."""

import jax
import jax.numpy as jnp
import jax.scipy as jsp
import jax.scipy.special as sp
import numpy as np
from jax import lax, random


def rand(seed, *shape, scale=1.0):
    return jnp.asarray((np.random.default_rng(seed).standard_normal(shape) * scale).astype(np.float32))


def ints(seed, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).integers(0, high, shape, np.int32))


def uniform(seed, low, high, *shape):
    return jnp.asarray(np.random.default_rng(seed).uniform(low, high, shape).astype(np.float32))


def long_attention():
    """Causal attention over 4,096 positions, forward and backward, written out."""

    def loss(q, k, v):
        scores = jnp.einsum("hqd,hkd->hqk", q, k) / 8
        scores = jnp.where(jnp.tril(jnp.ones((4096, 4096), bool)), scores, -jnp.inf)
        return (jnp.einsum("hqk,hkd->hqd", jax.nn.softmax(scores), v) ** 2).sum()

    return jax.grad(loss, (0, 1, 2)), (rand(0, 4, 4096, 64), rand(1, 4, 4096, 64), rand(2, 4, 4096, 64))


def wide_vocabulary():
    """A language model's last layer and its loss."""

    def loss(w, h, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(h @ w.T), labels[:, None], 1).mean()

    return jax.value_and_grad(loss, (0, 1)), (rand(0, 32000, 256, scale=0.06), rand(1, 1024, 256), ints(2, 32000, 1024))


def deep_convolutions():
    """Wide 3 x 3 convolutions, as in VGG."""

    def step(ws, x):
        for w in ws:
            x = jax.nn.relu(lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")))
        return x

    return step, ([rand(i, 3, 3, 128, 128, scale=0.04) for i in range(4)], rand(9, 4, 56, 56, 128))


def inverse_stft_conv():
    """An inverse short-time transform as a transposed convolution: 514 channels to one, 512 taps, a stride of 128."""
    return (lambda x, w: lax.conv_transpose(x, w, (128,), "VALID", dimension_numbers=("NCH", "IOH", "NCH"))), (
        rand(0, 1, 514, 120),
        rand(1, 514, 1, 512),
    )


def int8_product():
    """A product of bytes, summed in 32 bits."""

    def step(x, w):
        return lax.dot(x, w, preferred_element_type=jnp.int32)

    return step, ((ints(0, 255, 256, 1024) - 127).astype(jnp.int8), (ints(1, 255, 1024, 1024) - 127).astype(jnp.int8))


def gaussian_process():
    """The marginal likelihood of 1,500 points, and its gradient."""

    def loss(p, x, y):
        z = x / jnp.exp(p[:4])
        k = jnp.exp(p[4] - 0.5 * ((z[:, None] - z[None]) ** 2).sum(-1)) + (0.3 + jnp.exp(p[5])) * jnp.eye(len(x))
        factor = jnp.linalg.cholesky(k)
        return 0.5 * y @ jsp.linalg.cho_solve((factor, True), y) + jnp.log(jnp.diag(factor)).sum()

    return jax.value_and_grad(loss), (rand(0, 6, scale=0.1), rand(1, 1500, 4), rand(2, 1500))


def procrustes():
    """Ten thousand best rotations, each by a 3 x 3 SVD."""

    def align(a, b):
        u, _, vt = jnp.linalg.svd(a.T @ b + 4 * jnp.eye(3))
        return u @ vt

    return jax.vmap(align), (rand(0, 10000, 12, 3, scale=0.3), rand(1, 10000, 12, 3, scale=0.3))


def small_spectra():
    """Eigenvalues of many 16 x 16 covariances."""
    return lambda x: jnp.linalg.eigvalsh(x @ x.mT), (rand(0, 1000, 16, 24),)


def many_solves():
    """Ridge regressions of 40 unknowns, as in alternating least squares."""
    return jax.vmap(lambda a, y: jnp.linalg.solve(a.T @ a + jnp.eye(40), a.T @ y)), (
        rand(0, 1000, 60, 40),
        rand(1, 1000, 60),
    )


def spectral_flow():
    """Two-dimensional turbulence by a pseudo-spectral method."""
    kx, ky = jnp.meshgrid(jnp.fft.fftfreq(256, 1 / 256), jnp.fft.rfftfreq(256, 1 / 256), indexing="ij")
    k2 = kx**2 + ky**2

    def advance(w, _):
        psi = w / jnp.maximum(k2, 1)
        u, v, wx, wy = (jnp.fft.irfft2(1j * f) for f in (ky * psi, -kx * psi, kx * w, ky * w))
        return (w - 1e-3 * jnp.fft.rfft2(u * wx + v * wy)) / (1 + 1e-6 * k2), None

    return lambda w: jnp.fft.irfft2(lax.scan(advance, jnp.fft.rfft2(w), None, length=10)[0]), (rand(0, 256, 256),)


def fft_cube():
    """The spectrum of a 96 x 96 x 96 field."""
    return jnp.fft.rfftn, (rand(0, 96, 96, 96),)


def resize_down():
    """A 1,080 x 1,920 colour image shrunk to 360 x 640, bilinearly with antialiasing."""
    return (lambda x: jax.image.resize(x, (3, 360, 640), "linear")), (rand(0, 3, 1080, 1920),)


def argpartition_rows():
    """The ten nearest of 5,000 distances in each of 200 rows, by argpartition."""
    return (lambda x: jnp.sort(jnp.argpartition(x, 10, 1)[:, :10], 1)), (rand(0, 200, 5000),)


def sparse_product():
    """PageRank over two million edges."""

    def step(x, rows, columns):
        return lax.fori_loop(0, 5, lambda _, x: 0.15 + 0.085 * jax.ops.segment_sum(x[columns], rows, 200000), x)

    return step, (rand(0, 200000), jnp.sort(ints(1, 200000, 2000000)), ints(2, 200000, 2000000))


def betainc_many():
    """The incomplete beta function at 50,000 points."""
    return sp.betainc, (uniform(0, 0.5, 30, 50_000), uniform(1, 0.5, 30, 50_000), uniform(2, 0, 1, 50_000))


def multinomial_draws():
    """5,000 multinomial draws of 1,000 trials over 10 classes."""
    return (lambda p, seed: random.multinomial(random.key(seed), 1000.0, p / p.sum(-1, keepdims=True))), (
        uniform(0, 0.1, 1, 5000, 10),
        jnp.asarray(1),
    )


WORKLOADS = [
    long_attention,
    wide_vocabulary,
    deep_convolutions,
    inverse_stft_conv,
    int8_product,
    gaussian_process,
    procrustes,
    small_spectra,
    many_solves,
    spectral_flow,
    fft_cube,
    resize_down,
    argpartition_rows,
    sparse_product,
    betainc_many,
    multinomial_draws,
]
