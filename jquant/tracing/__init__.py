"""Finds a model's weights, and its products with them, in its jaxpr."""
