"""Sorting, sets, statistics, signals, polynomials, padding and index helpers."""

from murni.numpy._more._applying import apply_along_axis, apply_over_axes
from murni.numpy._more._bits import packbits, unpackbits
from murni.numpy._more._editing import append, delete, insert, resize, trim_zeros
from murni.numpy._more._histograms import bincount, histogram, histogram2d, histogram_bin_edges, histogramdd
from murni.numpy._more._indices import (
    c_,
    diag_indices,
    diag_indices_from,
    fill_diagonal,
    index_exp,
    indices,
    ix_,
    mask_indices,
    mgrid,
    ogrid,
    r_,
    ravel_multi_index,
    s_,
    tril_indices,
    tril_indices_from,
    triu_indices,
    triu_indices_from,
    unravel_index,
)
from murni.numpy._more._padding import pad
from murni.numpy._more._polynomials import (
    poly,
    polyadd,
    polyder,
    polydiv,
    polyfit,
    polyint,
    polymul,
    polysub,
    polyval,
    roots,
    vander,
)
from murni.numpy._more._selecting import argwhere, choose, compress, extract, flatnonzero, nonzero, piecewise, place
from murni.numpy._more._sets import (
    intersect1d,
    isin,
    setdiff1d,
    setxor1d,
    union1d,
    unique,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from murni.numpy._more._signals import (
    bartlett,
    blackman,
    convolve,
    correlate,
    diff,
    ediff1d,
    gradient,
    hamming,
    hanning,
    interp,
    kaiser,
    trapezoid,
    unwrap,
)
from murni.numpy._more._sorting import (
    argpartition,
    argsort,
    digitize,
    lexsort,
    partition,
    searchsorted,
    sort,
    sort_complex,
)
from murni.numpy._more._statistics import (
    corrcoef,
    cov,
    median,
    nanmedian,
    nanpercentile,
    nanquantile,
    percentile,
    quantile,
)

__all__ = [
    "append", "apply_along_axis", "apply_over_axes", "argpartition", "argsort", "argwhere", "bartlett", "bincount",
    "blackman", "c_", "choose", "compress", "convolve", "corrcoef", "correlate", "cov", "delete", "diag_indices",
    "diag_indices_from", "diff", "digitize", "ediff1d", "extract", "fill_diagonal", "flatnonzero", "gradient",
    "hamming", "hanning", "histogram", "histogram2d", "histogram_bin_edges", "histogramdd", "index_exp", "indices",
    "insert", "interp", "intersect1d", "isin", "ix_", "kaiser", "lexsort", "mask_indices", "median", "mgrid",
    "nanmedian", "nanpercentile", "nanquantile", "nonzero", "ogrid", "packbits", "pad", "partition", "percentile",
    "piecewise", "place", "poly", "polyadd", "polyder", "polydiv", "polyfit", "polyint", "polymul", "polysub",
    "polyval", "quantile", "r_", "ravel_multi_index", "resize", "roots", "s_", "searchsorted", "setdiff1d", "setxor1d",
    "sort", "sort_complex", "trapezoid", "tril_indices", "tril_indices_from", "trim_zeros", "triu_indices",
    "triu_indices_from", "union1d", "unique", "unique_all", "unique_counts", "unique_inverse", "unique_values",
    "unpackbits", "unravel_index", "unwrap", "vander",
]  # fmt: skip
