"""Click networks: `models` registers them, and `deepfm`, `din` and `dpin` hold their PyTorch modules."""
