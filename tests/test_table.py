"""Every case of the table against JAX: value, dtype, gradient, `vmap` and `jit`."""

import functools
import importlib

import jax
import numpy as np
import pytest
from table import families, floats

import murni
from murni.core.array import as_array

# JAX is only the oracle here, and its compiler takes most of the time.
QUICKLY = {"xla_llvm_disable_expensive_passes": True, "xla_cpu_parallel_codegen_split_count": 1}
if jax.__version_info__ < (0, 11):
    QUICKLY["xla_cpu_use_fusion_emitters"] = False
CASES = [
    pytest.param(case, id=f"{family}-{case.name}-{number}")
    for family, cases in families().items()
    for number, case in enumerate(cases)
]


def resolve(library, name):
    module, _, attribute = f"{library.__name__}.{name}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), attribute)
    except ModuleNotFoundError:
        return functools.reduce(getattr, name.split("."), library)


def flat_function(library, case):
    """The case as a function from its arrays to the list of its results' leaves, and those arrays."""
    leaves, structure = jax.tree.flatten((case.args, case.kwargs))
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)]
    function = resolve(library, case.name)

    def call(*arrays):
        given = dict(zip(places, arrays))
        args, kwargs = structure.unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)])
        return jax.tree.leaves(case.via(function, library, *args, **kwargs) if case.via else function(*args, **kwargs))

    return call, [leaves[i] for i in places]


def is_inexact(value):
    return hasattr(value, "dtype") and hasattr(value, "ndim") and jax.numpy.issubdtype(value.dtype, np.inexact)


def with_gradients(library, function):
    """The results, then the gradient of a fixed weighting of them by each floating argument."""

    def both(*arrays):
        def floating(*arrays):
            results = function(*arrays)
            return [result for result in results if is_inexact(result)], results

        outputs, pull, results = library.vjp(floating, *arrays, has_aux=True)
        gradients = pull([floats(*y.shape, low=0.5, seed=i).astype(y.dtype) for i, y in enumerate(outputs)])
        return [*results, *(gradient for gradient, x in zip(gradients, arrays) if is_inexact(x))]

    return both


def assert_same(found, expected, tolerance, mode):
    assert len(found) == len(expected), mode
    for position, (ours, theirs) in enumerate(zip(found, expected)):
        where = f"{mode}, result {position}"
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
        if is_inexact(theirs):
            ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=where)
        else:
            np.testing.assert_array_equal(ours, theirs, err_msg=where)


@pytest.mark.parametrize("case", CASES)
def test_matches_jax(case):
    (ours, data), (theirs, _) = flat_function(murni, case), flat_function(jax, case)
    arrays, traceable = [as_array(x) for x in data], "jit" not in case.skip
    if "grad" not in case.skip and any(map(is_inexact, data)):
        ours, theirs = with_gradients(murni, ours), with_gradients(jax, theirs)
    expected = (jax.jit(theirs, compiler_options=QUICKLY) if traceable else theirs)(*map(jax.numpy.asarray, data))
    assert_same(ours(*arrays), expected, case.tolerance, "eager")
    if traceable:
        assert_same(murni.jit(ours)(*arrays), expected, case.tolerance, "jit")
    if traceable and data and "vmap" not in case.skip:
        # The second example differs a little, so that mixing examples up shows.
        others = [np.asarray(x * 0.97, x.dtype) if is_inexact(x) else x for x in data]
        looped = [np.stack(pair) for pair in zip(expected, ours(*map(as_array, others)))]
        assert_same(murni.vmap(ours)(*map(np.stack, zip(data, others))), looped, case.tolerance, "vmap")
