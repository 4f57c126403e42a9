"""Reads quantized Hugging Face folders: a module for each `quant_method`."""
