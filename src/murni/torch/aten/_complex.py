"""Complex numbers and Fourier transforms."""

import murni.numpy as jnp
from murni import lax
from murni.core.array import Array
from murni.torch.aten._operands import Ints, chosen
from murni.torch.aten._registry import named, operator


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
    return jnp.where(self == 0, lax.stop_gradient(jnp.angle(self)), jnp.angle(self))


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


def _register(name: str) -> None:
    def line(self: Array, n: int | None = None, dim: int = -1, norm: str | None = None) -> Array:
        return getattr(jnp.fft, name)(self, n, dim, norm)

    def space(self: Array, s: Ints | None = None, dim: Ints | None = None, norm: str | None = None) -> Array:
        axes = range(-len(s), 0) if dim is None and s is not None else dim
        sizes = s and axes and [self.shape[axis] if size == -1 else size for size, axis in zip(s, axes, strict=True)]
        return getattr(jnp.fft, f"{name}n")(self, sizes, axes and tuple(axes), norm)

    def plane(self: Array, s: Ints | None = None, dim: Ints = (-2, -1), norm: str | None = None) -> Array:
        return space(self, s, dim, norm)

    named(f"fft_{name}", line)
    named(f"fft_{name}2", plane)
    named(f"fft_{name}n", space)


for _name in ("fft", "ifft", "rfft", "irfft"):
    _register(_name)
