"""Quantized Hugging Face folders: a module for each `quant_method`. NumPy only."""
