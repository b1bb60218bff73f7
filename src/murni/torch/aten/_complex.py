"""Complex numbers and Fourier transforms."""

import murni.numpy as jnp
from murni import lax
from murni.core.array import Array
from murni.torch.aten._operands import Ints, as_inexact, chosen, require
from murni.torch.aten._registry import named, operator
from murni.torch.aten._slicing import unfold


@operator()
def complex(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


@operator()
def polar(abs: Array, angle: Array) -> Array:
    return complex(abs * jnp.cos(angle), abs * jnp.sin(angle))


@operator()
def view_as_complex(self: Array) -> Array:
    return complex(*jnp.unstack(self, axis=-1))


@operator()
def view_as_real(self: Array) -> Array:
    return jnp.stack([self.real, self.imag], -1)


@operator()
def real(self: Array) -> Array:
    return self.real


@operator()
def imag(self: Array) -> Array:
    return self.imag


@operator(".default", "_conj", "conj_physical")
def conj(self: Array) -> Array:
    return jnp.conj(self)


@operator()
def angle(self: Array) -> Array:
    value = jnp.angle(as_inexact(self))
    return jnp.where(self == 0, lax.stop_gradient(value), value)


def _norm(normalization: int, forward: bool) -> str:
    """NumPy's name for dividing by 1, by the root of the length, or by the length."""
    names = ["backward", "ortho", "forward"]
    return chosen("fft", "normalization", normalization, dict(enumerate(names if forward else names[::-1])))


@operator()
def _fft_c2c(self: Array, dim: Ints, normalization: int, forward: bool) -> Array:
    return (jnp.fft.fftn if forward else jnp.fft.ifftn)(self, None, dim, _norm(normalization, forward))


@operator()
def _fft_r2c(self: Array, dim: Ints, normalization: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(self, None, dim, _norm(normalization, True))


@operator()
def _fft_c2r(self: Array, dim: Ints, normalization: int, last_dim_size: int) -> Array:
    sizes = [*(self.shape[axis] for axis in dim[:-1]), last_dim_size]
    return jnp.fft.irfftn(self, sizes, dim, _norm(normalization, False))


@operator()
def fft_fftshift(self: Array, dim: Ints | None = None) -> Array:
    return jnp.fft.fftshift(self, dim)


@operator()
def fft_ifftshift(self: Array, dim: Ints | None = None) -> Array:
    return jnp.fft.ifftshift(self, dim)


@operator()
def stft(
    self: Array,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Array | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Array:
    require(not align_to_window, "stft", "align_to_window is not supported. Pad the signal first.", NotImplementedError)
    window = jnp.ones(win_length or n_fft, self.dtype) if window is None else window
    spare = n_fft - window.size
    frames = unfold(self, -1, n_fft, hop_length or n_fft // 4) * jnp.pad(window, (spare // 2, spare - spare // 2))
    is_real = not jnp.iscomplexobj(frames)
    transform = jnp.fft.rfft if (is_real if onesided is None else onesided) else jnp.fft.fft
    spectra = transform(frames, norm="ortho" if normalized else None).mT
    return spectra if (not is_real if return_complex is None else return_complex) else view_as_real(spectra)


def _register(name: str) -> None:
    def line(self: Array, n: int | None = None, dim: int = -1, norm: str | None = None) -> Array:
        return getattr(jnp.fft, name)(as_inexact(self), n, dim, norm)

    def space(self: Array, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None) -> Array:
        axes = range(-len(s), 0) if dim is None and s is not None else dim
        sizes = s and axes and [self.shape[axis] if size == -1 else size for size, axis in zip(s, axes, strict=True)]
        return getattr(jnp.fft, f"{name}n")(as_inexact(self), sizes, axes and tuple(axes), norm)

    def plane(self: Array, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None) -> Array:
        return space(self, s, dim, norm)

    named(f"fft_{name}", line)
    named(f"fft_{name}2", plane)
    named(f"fft_{name}n", space)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _register(_name)
