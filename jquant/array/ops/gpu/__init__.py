"""The GPU back end: it binds `pallas_kernels` to packed weights, and checks them before use."""
