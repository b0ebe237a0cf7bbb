"""Loads a graph: `loading` reads the edge and node tables, and `ids` matches node ids between them.

The edges become sparse matrices in `adjacency`, and the node table becomes one matrix in `node_features`.
"""
