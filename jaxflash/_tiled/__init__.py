"""Attention in plain JAX, over the kernels' operands, one block of queries at a time."""
