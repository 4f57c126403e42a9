"""The C++ kernels for CPUs, which torch calls too. No JAX."""
