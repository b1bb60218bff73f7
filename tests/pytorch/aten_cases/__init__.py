"""Cases for the ATen operators, and their comparison with PyTorch. Arrays in a case are NumPy's."""

import collections
import functools

import ml_dtypes
import numpy as np
import torch

import murni
import murni.numpy as jnp
from murni.torch import aten
from murni.torch._tracing.variants import variant

CASES = collections.defaultdict(list)
bfloat16 = np.dtype(ml_dtypes.bfloat16)
_generator = np.random.default_rng(0)
_TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2, "float64": 1e-9, "complex128": 1e-9}


class Fixed(np.ndarray):
    """Floats by which PyTorch does not differentiate."""


def case(names, *args, **kwargs):
    """Adds one call for each of the operators in `names`, which leaves out "aten." and ".default"."""
    for name in names.split():
        CASES[f"aten.{name}" if "." in name else f"aten.{name}.default"].append((args, kwargs))


def f(*shape, dtype=np.float32):
    return np.asarray(_generator.standard_normal(shape)).astype(dtype)


def unit(*shape):
    return np.asarray(_generator.uniform(0.1, 0.9, shape), np.float32)


def z(*shape):
    return (f(*shape) + 1j * f(*shape)).astype(np.complex64)


def ints(high, *shape, low=0, dtype=np.int64):
    return np.asarray(_generator.integers(low, high, shape), dtype)


def mask(*shape):
    return np.asarray(_generator.random(shape) < 0.6)


def floats(*values):
    return np.array(values, np.float32)


def fixed(x):
    return x.view(Fixed)


def torch_operator(name):
    _, packet, overload = name.split(".")
    return getattr(getattr(torch.ops.aten, packet), overload)


def _is_dtype(x):
    return isinstance(x, np.dtype) or (isinstance(x, type) and issubclass(x, np.generic))


def to_torch(x):
    if isinstance(x, np.ndarray):
        return torch.tensor(x.astype(np.float32)).bfloat16() if x.dtype == bfloat16 else torch.tensor(np.array(x))
    return getattr(torch, np.dtype(x).name) if _is_dtype(x) else x


def to_murni(x):
    return jnp.asarray(np.array(x), x.dtype) if isinstance(x, np.ndarray) else np.dtype(x) if _is_dtype(x) else x


def to_numpy(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return tensor.float().numpy().astype(bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def assert_same(found, expected, what):
    if not isinstance(expected, torch.Tensor):
        assert found == expected and type(found) is type(expected), what
        return
    expected = to_numpy(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), f"{what}: {found.type}, {expected.dtype}"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(found, expected, err_msg=what)
        return
    tolerance = _TOLERANCES.get(expected.dtype.name, 2e-5)
    found, expected = (np.asarray(x).astype(np.complex128 if x.dtype.kind == "c" else float) for x in (found, expected))
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance * scale, err_msg=what)


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def compare(name, args, kwargs, transform=lambda function: function, outputs=list):
    """Asserts that an operator gives PyTorch's values, dtypes and gradients."""
    leaves, structure = murni.tree.flatten((args, kwargs))
    varied = [i for i, x in enumerate(leaves) if type(x) is np.ndarray and jnp.issubdtype(x.dtype, jnp.inexact)]
    theirs, ours = list(map(to_torch, leaves)), list(map(to_murni, leaves))

    def call(function, values):
        positional, named = murni.tree.unflatten(structure, values)
        return outputs(_listed(function(*positional, **named)))

    expected = call(torch_operator(name), [x.requires_grad_() if i in varied else x for i, x in enumerate(theirs)])
    live = [i for i, y in enumerate(expected) if getattr(y, "requires_grad", False)]
    generator = torch.Generator().manual_seed(0)
    cotangents = [torch.randn(expected[i].shape, dtype=expected[i].dtype, generator=generator) for i in live]

    def forward(*inputs):
        function = functools.partial(aten.lookup(name), **variant(name, next(iter(theirs), None)))
        results = call(function, [dict(zip(varied, inputs)).get(i, x) for i, x in enumerate(ours)])
        return [results[i] for i in live], results

    def both(*inputs):
        if not live:
            return forward(*inputs)[1], []
        _, pull_back, results = murni.vjp(forward, *inputs, has_aux=True)
        # PyTorch's complex gradients are the conjugates of Murni's.
        return results, list(map(jnp.conj, pull_back([to_murni(to_numpy(x.conj())) for x in cotangents])))

    results, gradients = transform(both)(*(ours[i] for i in varied))
    assert len(results) == len(expected), name
    for i, pair in enumerate(zip(results, expected)):
        assert_same(*pair, f"result {i} of {name}")
    if live:
        inputs = [theirs[i] for i in varied]
        wanted = torch.autograd.grad([expected[i] for i in live], inputs, cotangents, materialize_grads=True)
        for i, pair in enumerate(zip(gradients, wanted)):
            assert_same(*pair, f"gradient {i} of {name}")
