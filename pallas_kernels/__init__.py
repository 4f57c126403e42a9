"""Mosaic GPU kernels over raw arrays. They import only JAX, and need version 0.11.2 or later."""
