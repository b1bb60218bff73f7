"""hard_set.py as a PyTorch user would write it, with SciPy where PyTorch has no such function. Only times are compared."""

import scipy.special
import torch
from torch import randn
from torch.nn import functional as F

torch.manual_seed(0)


def timed(wrap, step, *args):
    step = wrap(step)
    return lambda: step(*args)


def gradient(wrap, loss, wanted, *rest):
    loss, wanted = wrap(loss), [x.requires_grad_() for x in wanted]
    return lambda: torch.autograd.grad(loss(*wanted, *rest), wanted)


def long_attention(wrap):
    def loss(q, k, v):
        return (F.scaled_dot_product_attention(q, k, v, is_causal=True) ** 2).sum()

    return gradient(wrap, loss, [randn(1, 4, 4096, 64) for _ in range(3)])


def wide_vocabulary(wrap):
    def loss(w, h, labels):
        return F.cross_entropy(h @ w.T, labels)

    return gradient(wrap, loss, [0.06 * randn(32000, 256), randn(1024, 256)], torch.randint(32000, (1024,)))


def deep_convolutions(wrap):
    def step(ws, x):
        for w in ws:
            x = F.relu(F.conv2d(x, w, padding=1))
        return x

    ws = [(0.04 * randn(128, 128, 3, 3)).to(memory_format=torch.channels_last) for _ in range(4)]
    return timed(wrap, step, ws, randn(4, 128, 56, 56).to(memory_format=torch.channels_last))


def inverse_stft_conv(wrap):
    return timed(wrap, lambda x, w: F.conv_transpose1d(x, w, stride=128), randn(1, 514, 120), randn(514, 1, 512))


def int8_product(wrap):
    x, w = (torch.randint(-127, 128, shape, dtype=torch.int8) for shape in ((256, 1024), (1024, 1024)))
    return timed(wrap, torch._int_mm, x, w)


def gaussian_process(wrap):
    def loss(p, x, y):
        z = x / p[:4].exp()
        k = (p[4] - 0.5 * ((z[:, None] - z[None]) ** 2).sum(-1)).exp() + (0.3 + p[5].exp()) * torch.eye(len(x))
        factor = torch.linalg.cholesky(k)
        return 0.5 * y @ torch.cholesky_solve(y[:, None], factor)[:, 0] + factor.diag().log().sum()

    return gradient(wrap, loss, [0.1 * randn(6)], randn(1500, 4), randn(1500))


def procrustes(wrap):
    def step(a, b):
        u, _, vt = torch.linalg.svd(a.mT @ b + 4 * torch.eye(3))
        return u @ vt

    return timed(wrap, step, 0.3 * randn(10000, 12, 3), 0.3 * randn(10000, 12, 3))


def small_spectra(wrap):
    return timed(wrap, lambda x: torch.linalg.eigvalsh(x @ x.mT), randn(1000, 16, 24))


def many_solves(wrap):
    def step(a, y):
        return torch.linalg.solve(a.mT @ a + torch.eye(40), a.mT @ y)

    return timed(wrap, step, randn(1000, 60, 40), randn(1000, 60, 1))


def spectral_flow(wrap):
    kx, ky = torch.meshgrid(torch.fft.fftfreq(256, 1 / 256), torch.fft.rfftfreq(256, 1 / 256), indexing="ij")
    k2 = kx**2 + ky**2

    def step(w):
        w = torch.fft.rfft2(w)
        for _ in range(10):
            psi = w / k2.clamp(min=1)
            u, v, wx, wy = (torch.fft.irfft2(1j * f) for f in (ky * psi, -kx * psi, kx * w, ky * w))
            w = (w - 1e-3 * torch.fft.rfft2(u * wx + v * wy)) / (1 + 1e-6 * k2)
        return torch.fft.irfft2(w)

    return timed(wrap, step, randn(256, 256))


def fft_cube(wrap):
    return timed(wrap, torch.fft.rfftn, randn(96, 96, 96))


def resize_down(wrap):
    return timed(wrap, lambda x: F.interpolate(x, (360, 640), mode="bilinear", antialias=True), randn(1, 3, 1080, 1920))


def argpartition_rows(wrap):
    return timed(wrap, lambda x: x.topk(10, largest=False, sorted=False).indices.sort().values, randn(200, 5000))


def sparse_product(wrap):
    edges = torch.randint(200000, (2, 2000000))
    matrix = torch.sparse_coo_tensor(edges, torch.ones(2000000), (200000, 200000)).to_sparse_csr()

    def step(x):
        for _ in range(5):
            x = 0.15 + 0.085 * (matrix @ x)
        return x

    return timed(lambda f: f, step, randn(200000))


def betainc_many(wrap):
    a, b, x = torch.rand(3, 50000).numpy()
    return timed(lambda f: f, scipy.special.betainc, 0.5 + 29.5 * a, 0.5 + 29.5 * b, x)


def multinomial_draws(wrap):
    return timed(lambda f: f, torch.distributions.Multinomial(1000, 0.1 + 0.9 * torch.rand(5000, 10)).sample)
