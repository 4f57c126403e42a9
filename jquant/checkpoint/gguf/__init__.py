"""Reads GGUF, the file format of llama.cpp."""
