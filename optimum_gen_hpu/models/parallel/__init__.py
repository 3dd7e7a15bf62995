"""Tensor parallelism in plain tensors: each rank's part of a weight, and the collectives between them."""
