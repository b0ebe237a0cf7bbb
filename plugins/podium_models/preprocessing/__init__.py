"""Preprocessing for models that are sensitive to feature scale.

`scaling` splits the feature matrix into scaled numbers and embedding indices, and standardizes the target.
`design_matrix` expands those into one dense matrix. Each transform has a NumPy form and an equal ONNX form.
"""
