"""The table of functions with a symbolic size, against eager mode: values, gradients, and what must raise.

This names the first axis of every case, and tries the rest on a sample. `make test-sizes` tries all of it: every axis
and integer by name and as the length of a selection, with NaN in the padding, and compiled.
"""

import functools
import os
import pathlib
import re
import zlib

import pytest
from sizes.sized_cases import REFUSED_BY_EAGER, Compiled, Symbolic, variants
from table import families
from test_table import assert_same

from murni.errors import InconclusiveDimensionOperation

IS_WHOLE = bool(os.environ.get("MURNI_WHOLE_TABLE"))
PADDED_ONE_IN, COMPILED_ONE_IN = (1, 1) if IS_WHOLE else (32, 512)
CASES = {f"{family}-{case.name}-{n}": case for family, cases in families().items() for n, case in enumerate(cases)}
PAGE = (pathlib.Path(__file__).parents[2] / "docs" / "sizes.md").read_text()
SECTION = PAGE.partition("## What cannot take a symbolic size")[2]
REFUSED = {name for row in re.findall(r"(?m)^\|[^|]*\|(.*)", SECTION) for name in re.findall(r"`([\w.]+)`", row)}
# What these compute, or its shape, differs for a small size. A name is then traced again, and a length is refused.
BRANCHING = {
    f"{module}.{name}"
    for module, names in {
        "lax": "reduce_window scatter scatter_add scatter_apply scatter_max scatter_min scatter_mul scatter_sub",
        "lax.linalg": "cholesky_update lu ormqr qr svd",
        "numpy": "apply_along_axis convolve correlate cov delete diag diagonal poly polyder polydiv split trace",
        "numpy.linalg": "cond diagonal lstsq matrix_norm matrix_rank norm pinv qr svd svdvals trace",
        "random": "orthogonal",
        "scipy": "interpolate.RegularGridInterpolator sparse.linalg.gmres stats.mode",
        "scipy.signal": "correlate fftconvolve",
        "scipy.linalg": "convolution_matrix lu lu_factor polar qr qr_multiply svd",
    }.items()
    for name in names.split()
}

pytestmark = pytest.mark.filterwarnings("ignore::murni.errors.RecompilationWarning")


def is_sampled(name, one_in):
    return zlib.crc32(name.encode()) % one_in == 0


def tolerance_of(case):
    """Repeated rows make matrices worse conditioned, and the covariance of a density estimate nearly singular."""
    return 1e-2 if case.name == "scipy.stats.gaussian_kde" else case.tolerance and max(3 * case.tolerance, 1e-4)


def compared(sized, run, sizes):
    """Checks `run` at each size. Gives "refused" or "branching" where only `run` raises, and does so clearly."""
    for size in dict.fromkeys(sizes):
        expected, where = sized.expected(size), f"{sized}, which is {size}"
        try:
            found = run(size)
        except REFUSED_BY_EAGER as error:
            if expected is None:
                continue
            is_refusal = isinstance(error, InconclusiveDimensionOperation)
            if not is_refusal and "what is computed from it needs" not in str(error):
                raise
            assert re.search(r"(?s)(shapes=|size=|linspace).*\n  at .*tests.*\.py:\d+", str(error)), where
            yield "refused" if is_refusal else "branching"
            continue
        assert expected is not None, f"{where}: eager mode raises"
        assert_same(found, expected, tolerance_of(sized.case), where)


def by_name(sized, runner):
    found = set(compared(sized, runner.named, (sized.larger, sized.size, *[2] * IS_WHOLE, 1)))
    return found | ({"branching"} if len(runner.traces) > 1 else set())


def by_mask(sized, runner):
    room = max(sized.size, 3)
    return set(compared(sized, functools.partial(runner.selected, room=room), (room, 2, 1, 0)))


def require_listed(sized, found):
    """An integer beside arrays may be an order, a count of pieces or the like, which the page covers in a sentence."""
    if sized.is_size:
        assert "refused" not in found or sized.case.name in REFUSED, f"{sized} is refused"
        assert "branching" not in found or sized.case.name in BRANCHING, f"{sized} branches on it"


@pytest.mark.skipif(IS_WHOLE, reason="The next test then covers it.")
@pytest.mark.parametrize("family", families())
def test_the_first_axis_by_name(family):
    for case in families()[family]:
        if sized := next(variants(case), None):
            require_listed(sized, by_name(sized, Symbolic(sized, pads=False)))


@pytest.mark.parametrize("name", [name for name in CASES if is_sampled(name, PADDED_ONE_IN)])
def test_every_size_by_name_and_by_mask(name):
    for sized in variants(CASES[name]):
        runner = Symbolic(sized, pads=False)
        named = by_name(sized, runner)
        runner.pads = True
        named |= by_name(sized, runner)
        require_listed(sized, named | by_mask(sized, Symbolic(sized, pads=True)))


@pytest.mark.parametrize("name", [name for name in CASES if is_sampled(name, COMPILED_ONE_IN)])
def test_the_first_axis_compiled(name):
    if sized := next(variants(CASES[name]), None):
        require_listed(sized, by_name(sized, Compiled(sized)) | by_mask(sized, Compiled(sized)))


@pytest.mark.parametrize("kind", ["refused", *["branching"] * IS_WHOLE])
def test_all_that_is_listed_belongs_there(kind):
    names = REFUSED if kind == "refused" else BRANCHING

    def belongs(name):
        every = (sized for case in CASES.values() if case.name == name for sized in variants(case) if sized.is_size)
        return any(kind in check(sized, Symbolic(sized, False)) for sized in every for check in (by_name, by_mask))

    assert names and not [name for name in sorted(names) if not belongs(name)]
