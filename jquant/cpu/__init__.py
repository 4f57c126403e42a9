"""The C++ kernels for CPUs, and their bindings."""
