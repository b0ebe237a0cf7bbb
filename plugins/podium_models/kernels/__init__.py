"""Distance-based models.

`lengthscales` learns a kernel, a sum of `components`, from the design matrix. `knn` predicts with it, and so
does `kernel_ridge` through `solver`. `partition` splits rows into cells, which bounds the size of each solve.
"""
