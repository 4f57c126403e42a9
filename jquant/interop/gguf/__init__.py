"""GGUF, the file format of llama.cpp. Reading needs NumPy only."""
