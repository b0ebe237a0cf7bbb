"""Sparse inputs: `libffm` parses lines and `multi_valued` hashes tokens, both into `HashedRows`."""
