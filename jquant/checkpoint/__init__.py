"""Opens any model file, and writes those of jquant. No JAX."""
