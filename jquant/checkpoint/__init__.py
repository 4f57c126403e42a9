"""The file format: its schema, safetensors files, and atomic writes. NumPy only."""
