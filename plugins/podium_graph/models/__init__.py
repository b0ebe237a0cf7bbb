"""The registered graph models. No module here imports PyTorch at import time.

`proxy_operator` ranks the network families, and `gnn` trains ensembles of the best ones
with `podium_graph.networks`. `sgc` is a linear model that needs no PyTorch.
"""
