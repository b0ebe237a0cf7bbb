"""Sparse matrix products with top-k pruning: `csr` is the interface, and `kernels` the numba loops."""
