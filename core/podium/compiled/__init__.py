"""A runtime that evaluates an ONNX graph's trees, kernel expansions and single rows in compiled kernels.

`loading` is fast to import. `runtime` imports onnx, and only loading the kernels imports numba.
"""
