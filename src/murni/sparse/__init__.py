"""Sparse arrays, whose time and memory follow the number of stored entries."""

from murni.sparse import _methods  # noqa: F401 (it gives the formats their methods)
from murni.sparse._arrays import BCOO, BCSR, JAXSparse, SparseEfficiencyError, SparseEfficiencyWarning
from murni.sparse._conversion import (
    bcoo_extract,
    bcoo_fromdense,
    bcoo_todense,
    bcsr_extract,
    bcsr_fromdense,
    bcsr_sum_duplicates,
    bcsr_todense,
    todense,
)
from murni.sparse._creation import empty, eye, random_bcoo
from murni.sparse._derivatives import grad, jacfwd, jacrev, value_and_grad
from murni.sparse._functions import (
    bcoo_broadcast_in_dim,
    bcoo_concatenate,
    bcoo_conv_general_dilated,
    bcoo_dot_general,
    bcoo_dot_general_sampled,
    bcoo_dynamic_slice,
    bcoo_gather,
    bcoo_multiply_dense,
    bcoo_multiply_sparse,
    bcoo_reduce_sum,
    bcoo_reshape,
    bcoo_rev,
    bcoo_slice,
    bcoo_squeeze,
    bcoo_transpose,
    bcsr_broadcast_in_dim,
    bcsr_concatenate,
    bcsr_dot_general,
)
from murni.sparse._layouts import bcoo_sort_indices, bcoo_sum_duplicates, bcoo_update_layout
from murni.sparse._sparsify import sparsify

__all__ = [
    "BCOO", "BCSR", "JAXSparse", "SparseEfficiencyError", "SparseEfficiencyWarning", "bcoo_broadcast_in_dim",
    "bcoo_concatenate", "bcoo_conv_general_dilated", "bcoo_dot_general", "bcoo_dot_general_sampled",
    "bcoo_dynamic_slice", "bcoo_extract", "bcoo_fromdense", "bcoo_gather", "bcoo_multiply_dense",
    "bcoo_multiply_sparse", "bcoo_reduce_sum", "bcoo_reshape", "bcoo_rev", "bcoo_slice", "bcoo_sort_indices",
    "bcoo_squeeze", "bcoo_sum_duplicates", "bcoo_todense", "bcoo_transpose", "bcoo_update_layout",
    "bcsr_broadcast_in_dim", "bcsr_concatenate", "bcsr_dot_general", "bcsr_extract", "bcsr_fromdense",
    "bcsr_sum_duplicates", "bcsr_todense", "empty", "eye", "grad", "jacfwd", "jacobian", "jacrev", "random_bcoo",
    "sparsify", "todense", "value_and_grad",
]  # fmt: skip

jacobian = jacrev
